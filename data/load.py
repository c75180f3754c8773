"""Loading a run's splits, and checking that all ranks and attempts see the same, prepared alike."""

import os
import pkgutil
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from ..general_util import UserError, json_sha256, log
from ..general_util.distributed.world import World
from ..general_util.seeding import Stream, derive, permutation
from ..general_util.tensors import digest, tensors_in
from ..trainer.config import DataSettings, Job, Settings, flatten, is_set
from ..trainer.config.data_sources import PATH_KEYS, SPELLING_KEYS
from ..trainer.config.schema import named_nodes
from ..trainer.runs import Record, fetch, url_of
from .batch import is_pair
from .custom import draws_at_random
from .hash_samples import Survey, fixed_places
from .images import folder, published, synthetic  # noqa: F401 (forked ranks find them imported)
from .images.transforms import normalizer_for
from .order import with_sources_apart
from .read_samples import Samples, TensorSamples, peek
from .source import Source
from .splits import DataInfo, Splits, names_of
from .tables.labels import describe_classes, positive_of

_COMPARED_SAMPLES, _CUT = 32, ("train", "val")


def load_data(
    settings: Settings, known: DataInfo | None = None, stored: Record | None = None, **context: Any
) -> tuple[Splits, DataInfo]:
    """`stored` is the record of a run that goes on. `Source` describes `known` and `context`."""
    _check_split_keys(settings.data, is_training=known is None)
    data, earlier = _with_urls_fetched(settings.data), known or DataInfo.of(stored)
    reader = pkgutil.resolve_name(f"{__package__}.{data.source.reader}")
    source: Source = reader(replace(settings, data=data), known, earlier, **context)
    trained, at_random = source.trained, not earlier or earlier.shortens_at_random
    uncut, info = source.load()
    _refuse_idle_keys(source, uncut, info)

    splits = _shortened(uncut, data, at_random and data.source.is_users)
    can_be_cut = "train" in uncut and not (source.is_other and len(uncut["train"]) < 2)
    if can_be_cut and not info.val_is_cut_out and (cut := source.val_cut(uncut)):
        whole, info = splits["train"], replace(info, val_is_cut_out=True)
        survey = source.survey("train", whole, info) if source.cuts_by_content else None
        train, val = source.cut_val(cut, survey or Survey(len(whole)), source.labels_of(whole))
        splits |= {"train": whole.subset(train), "val": whole.subset(val)}
    splits = {n: splits[n] for kind in ("train", "val", "test") for n in names_of(kind, splits)}
    info = replace(
        info,
        shortens_at_random=at_random,
        cuts_by_content=source.cuts_by_content,
        is_stratified=source.is_stratified,
        notes=[*(info.notes or ()), *source.notes] or None,
    )

    info, surveys = _surveyed(source, _with_labels(source, info, splits), splits, uncut)
    cut_out = surveys.get("val") if info.val_is_cut_out and not known else None
    trained.add([surveys.pop(name) for name in names_of("train", surveys)], cut_out)
    if known:
        splits = _held_out_splits(source, splits, uncut, info)
    for name, samples in splits.items():
        # A folder of classes that is evaluated whole was no held-out split until now.
        if name != "train" and (survey := surveys.get(name) or source.survey(name, samples, info)):
            trained.held_out[name] = survey
            if data.group and "groups" not in survey.keys:
                log.warning(
                    f"the {name} split has no column {data.group!r}, so its groups cannot be "
                    "checked. If the run has trained on them, its scores are too good."
                )
        if samples.stream:
            samples.stream.on_read = partial(trained.add_streamed, name)
    info = replace(info, overlap=trained.overlaps())

    splits = source.prepare(splits, uncut, info)
    if source.eval_transform and not data.source.is_code:
        inputs = peek([*splits.values()][-1], [[0]])[0][0]
        info = replace(info, input_shape=[*inputs.shape[1:]] if hasattr(inputs, "shape") else None)
    is_lone = bool(source.transform) != bool(source.eval_transform)
    if is_lone and not _needs_no_counterpart(splits, known or info, bool(source.transform)):
        raise UserError(
            "only one of data.transform and data.eval_transform is set, so the training and the "
            "held-out samples would be prepared differently.\nSet the other to the same "
            "preparation. If a dataset of your own needs none there, name torch.nn.Identity."
        )
    return splits, info


def _with_urls_fetched(data: DataSettings) -> DataSettings:
    """The run's config keeps the URLs, and its fingerprint notices a file that changes there."""
    if data.source.reads_root and data.name != "image_folder" and url_of(data.root or ""):
        raise UserError(f"data={data.name} writes to data.root.\nName a local folder, not a URL.")
    path_keys = (*PATH_KEYS, "labels", "root") if data.source.reads_root else PATH_KEYS

    def local(key: str, value: Any) -> Any:
        if isinstance(value, dict) and not is_set(value):  # Such as data.train.NAME.path.
            return {name: local(name, item) for name, item in value.items()}
        is_url = key in path_keys and isinstance(value, str) and url_of(value)
        return str(fetch(value)) if is_url else value

    return replace(data, **{key: local(key, value) for key, value in vars(data).items()})


def _shortened(uncut: Splits, data: DataSettings, at_random: bool) -> Splits:
    """`at_random` is for data that may be sorted, where the first samples would be of one class."""
    splits = dict(uncut)
    for name in [*names_of("train", uncut), *_tested(uncut)]:
        size, count = data.train_size if name == "train" else data.test_size, len(uncut[name])
        if size and size < count:
            drawn = permutation(derive(0, Stream.SPLIT, 1), count, 0, size)
            splits[name] = uncut[name].subset(np.sort(drawn) if at_random else np.arange(size))
    return splits


def _tested(splits: Splits) -> list[str]:
    """The splits that data.test_size shortens."""
    return names_of("test", splits) or names_of("val", splits)


def _with_labels(source: Source, info: DataInfo, splits: Splits) -> DataInfo:
    """`info` with the positive class, and with what a baseline needs of the training targets."""
    data, earlier, classes = source.data, source.earlier, info.classes or []
    if source.labels.targets is not None and not source.known:
        targets = source.labels_of(splits["train"]).targets
        if classes:
            counts = np.bincount(targets.ravel().astype(np.int64), minlength=len(classes))
            info = replace(info, class_counts=counts.tolist())
        else:
            info = replace(info, target_means=np.atleast_1d(targets.mean(0, np.float64)).tolist())
    if len(classes) == 2 and "positive" in data.source.keys:
        kept = earlier.positive if earlier and earlier.classes == classes else None
        # The rarer class is that of the whole set, so that all folds have the same.
        share = 0 if source.labels.targets is None else source.labels.targets.mean()
        info = replace(info, positive=(place := positive_of(classes, data.positive, share, kept)))
        if source.known:
            log.info(f"The positive class is {classes[place][:30]!r}.")
    elif data.positive is not None:
        labels = [target["categories"] for target in (info.encoding or {}).get("targets", ())]
        if {len(two) == 2 and positive_of(two, data.positive) for two in labels} != {1}:
            raise UserError(
                "data.positive needs a target of two classes, and cannot change for several "
                "labels.\nLeave it out."
            )
    if data.stratify and info.val_is_cut_out and not (info.is_stratified or source.known):
        raise UserError("data.stratify needs classes, and no data.time.\nLeave it out.")
    return info


def _surveyed(
    source: Source, info: DataInfo, splits: Splits, uncut: Splits
) -> tuple[DataInfo, dict[str, Survey]]:
    """`info` with the sizes and the checksums, and the hashes of each split."""
    sizes = {n: sum(s.stream.lengths or ()) if s.stream else len(s) for n, s in splits.items()}
    fingerprint = json_sha256([info.fingerprint, sizes])
    checksums, surveys = {"all: spaced": fingerprint}, dict[str, Survey]()
    if "train" in uncut:
        checksums["train: source size"] = str(len(uncut["train"]))
    checksums |= info.checksums or {}  # A source that cuts val itself knows its size better.
    if info.val_is_cut_out:
        checksums["val: places"] = digest(torch.from_numpy(np.asarray(splits["val"].indices)))
    if isinstance(splits.get("val"), TensorSamples):
        checksums["val: source"] = json_sha256(info.fingerprint)
    for name, samples in with_sources_apart(splits).items():
        is_needed = not (source.known and name.startswith("train"))
        if is_needed and (survey := source.survey(name, samples, info)):
            surveys[name] = survey
            checksums |= {f"{name}: {what}": value for what, value in survey.checksums.items()}
    if source.fingerprints_by_survey:
        fingerprint = json_sha256(checksums)
    if source.data.folds:  # A report on the folds tells by this whether they had the same data.
        checksums["all: uncut: spaced"] = json_sha256(info.fingerprint)
    return replace(info, fingerprint=fingerprint, sizes=sizes, checksums=checksums), surveys


def _check_split_keys(data: DataSettings, is_training: bool) -> None:
    if (data.folds or data.fold is not None) and data.fold not in range(data.folds or 0):
        raise UserError(
            "data.folds and data.fold go together, and the folds count from 0.\nName one, as in "
            "data.folds=5 data.fold=0, or run them all with -m 'data.fold=range(5)'"
        )
    # An evaluation may leave the fold out with data.val_fraction=0.
    if data.folds and (data.val_fraction or (is_training and data.val_fraction == 0)):
        raise UserError(
            "data.folds and data.val_fraction both say what val is.\nAdd data.val_fraction=null."
        )
    # An evaluation may switch a split off with a null, and leave its keys.
    for name in ("train", "val", "test") if is_training else ():
        node, named = getattr(data, name) or {}, named_nodes(data, name)
        idle = [key for key in node if key[0] != "_" and node[key] is not None and key not in named]
        if idle and not is_set(node):
            raise UserError(
                f"data.{name}.{idle[0]} has no effect without data.{name}._target_.\nName a "
                f"dataset there, or leave the key out: ~data.{name}.{idle[0]}"
            )


def _refuse_idle_keys(source: Source, uncut: Splits, info: DataInfo) -> None:
    """Those that this data would ignore. An evaluation may leave those of training as they are."""
    data, trains = source.data, not source.known
    has_own_val = names_of("val", uncut) and "train" in uncut and not info.val_is_cut_out
    paths = str([getattr(data, key) for key in (*PATH_KEYS, "labels", "train", "val", "test")])
    is_stream, tested = "train" in uncut and uncut["train"].stream, _tested(uncut)
    # data.val_fraction=0 turns the cut off for a last run on all rows, and may leave its keys.
    may_cut = info.val_is_cut_out or source.val_cut(uncut) or data.val_fraction == 0
    # The keys, whether they are idle, and why.
    for keys, is_idle, why in [
        (
            "transform eval_transform",
            "path" in data.source.keys,
            f"with data={data.name}, which takes no data.transform. data.batch_transform works",
        ),
        ("augment flip crop_padding", trains and is_set(data.transform), "beside data.transform"),
        (
            f"target file group time {' '.join(SPELLING_KEYS)}",
            trains and data.name == "image_folder" and not data.labels,
            "without a table of labels in data.labels",
        ),
        ("sheet", trains and ".xls" not in paths.lower(), "without an Excel workbook"),
        (
            "root",
            trains and data.root and not (data.source.reads_root or _is_passed_on(source.settings)),
            f"with data={data.name}. For a folder of images, add data=image_folder. A dataset of "
            "your own takes it as '+data.train.root=${data.root}'",
        ),
        ("val_fraction folds", has_own_val, "on data that has a val split of its own"),
        ("time stratify", trains and not may_cut, "unless data.val_fraction or data.folds cut val"),
        ("test_size", trains and data.source.is_code and not tested, "without a held-out set"),
        (
            "test_size",
            any(uncut[name].stream for name in tested),
            "on a stream, which trainer.max_eval_batches shortens",
        ),
        ("train_size", is_stream, "on a stream, which trainer.max_steps shortens"),
        ("val_fraction folds", is_stream, "on a stream. data.val._target_ names held-out data"),
        ("shuffle sampler batch_sampler", is_stream, "on a stream, which has no indices"),
        ("lanes", trains and not is_stream, "unless data.train is a stream"),
    ]:
        for key in keys.split() if is_idle else ():
            if is_set(value) if isinstance(value := getattr(data, key), dict) else value:
                raise UserError(f"data.{key} has no effect {why}.\nLeave it out, or switch it off.")


def _is_passed_on(settings: Settings) -> bool:
    """Whether another key names data.root or a path in it, as one that interpolates it does."""
    root, values = Path(str(settings.data.root)), flatten(asdict(settings))
    del values["data.root"], values["run_dir"]
    texts = [item for v in values.values() for item in (v if isinstance(v, list) else [v])]
    paths = [Path(os.path.expanduser(text)) for text in texts if isinstance(text, str)]
    # data.root has been made absolute, perhaps in another working directory than this.
    return any(
        root.name in path.parts or (path.exists() and path.resolve().is_relative_to(root.resolve()))
        for path in paths
        if len(str(path)) < 256
    )


def _needs_no_counterpart(splits: Splits, info: DataInfo, is_for_training: bool) -> bool:
    """One transform without the other is right for an augmentation, and wrong for a preparation."""
    if "train" not in splits:  # An evaluation. Training has compared them, if it held any out.
        return len(info.sizes or ()) > 1 or not is_for_training
    if len(splits) == 1:
        return True
    train, held_out, *_ = cast(Any, splits.values())
    transformed, other = (train, held_out) if is_for_training else (held_out, train)
    if (after := _inputs(transformed, info)) is None:
        return True  # The first step reports what is wrong with it.
    # With pixels, the other splits get the built-in normalisation.
    before = None if info.mean else _inputs(replace(transformed, transform=None), info)
    if not _are_alike(after, before):
        return _are_alike(after, _inputs(other, info))
    # What changes every training sample in the same way each time is no augmentation.
    again = _inputs(transformed, info, key=1)
    return not (is_for_training and again and digest(before) != digest(after) == digest(again))


def _inputs(samples: Samples, info: DataInfo, key: int = 0) -> list[Any] | None:
    """What the model would get from a few samples, or None if they make no batch."""
    try:
        batches = peek(samples, fixed_places(len(samples), _COMPARED_SAMPLES)[:, None], key)
    except Exception:  # Such as images that only the transform turns into tensors.
        return None
    inputs = [batch[0] if is_pair(batch) else batch for batch in batches]
    normalizer = normalizer_for(info, torch.device("cpu"), samples=samples)
    return list(map(normalizer, inputs)) if normalizer else inputs


def _are_alike(inputs: list[Any], others: list[Any] | None) -> bool:
    """In their tensors' dimensions and kinds, and roughly in their mean and deviation."""
    if others is None:
        return False
    forms, means, deviations = zip(_summary(inputs), _summary(others), strict=True)
    low, high = sorted(deviations)
    return forms[0] == forms[1] and not (abs(means[0] - means[1]) > high / 2 or high > 1.5 * low)


def _summary(inputs: list[Any]) -> tuple[Any, ...]:
    tensors = [tensor.to_dense().flatten().float() for tensor in tensors_in(inputs)]
    values = torch.cat([torch.zeros(0), *tensors]).nan_to_num()
    form = [(tensor.dim(), tensor.is_floating_point()) for tensor in tensors_in(inputs[0])]
    return form, values.mean().item(), values.std().item()


def checked_data(
    job: Job, world: World, splits: Splits, info: DataInfo, stored: Record | None
) -> DataInfo:
    before, data = DataInfo.of(stored) or info, job.settings.data
    info = replace(info, repeats=before.repeats and all(world.gather(info.repeats)))
    first = world.broadcast(info)
    if info.repeats and not all(world.gather(info.may_equal(first) and info.may_equal(before))):
        info = replace(info, repeats=not any(world.gather(draws_at_random(splits, info))))
    if not info.repeats:
        log.warning(
            "the data draws from a generator of its own, so its draws will not repeat: a resumed "
            "run is not bit-identical, and changes to its inputs may go unnoticed."
        )
    refuse_streams_split_by_rank(splits, info, world)
    if not all(agree := world.gather(info.may_equal(first))) and not data.allow_changed:
        raise UserError(
            f"ranks 0 and {agree.index(False)} see different data.\nGive every node the same "
            "files. If a dataset only differs in rounding, set data.allow_changed=true."
        )
    if not info.may_equal(before) and not data.allow_changed:
        raise UserError(
            f"the data has changed since {job.folder} was trained on it.\nRestore it, "
            "choose another run_dir, or go on regardless with data.allow_changed=true."
        )
    may_overlap = info.val_is_cut_out and stored and stored.step and not data.allow_overlap
    if may_overlap and _is_cut_anew(info, before):
        raise UserError(
            f"the val split would be another part of the training set than when {job.folder} "
            "began, and so overlap with samples that it has trained on.\nKeep the data's size, its "
            "labels and data.val_fraction, or score them with data.allow_overlap=true. For other "
            "data, start a new run with init_from."
        )
    return info


def refuse_streams_split_by_rank(splits: Splits, info: DataInfo, world: World) -> None:
    """One rank reads each lane, so what such a stream leaves to the others would be lost."""
    everyone = world.gather(info)
    differing = {name for other in everyone for name in other.changed_parts(everyone[0])}
    for name, samples in splits.items() if world.size > 1 else ():
        stream = samples.stream
        if stream and (name in differing if everyone[0].repeats else stream.asks_for_rank):
            raise UserError(
                f"{stream.key} gives other samples on each rank, and anyrank splits each batch "
                "over the ranks itself.\nTake no rank into account, and give every node the same "
                "files. To share the reading, split by `lane` and `lanes`, and set data.lanes."
            )


def _is_cut_anew(info: DataInfo, before: DataInfo) -> bool:
    now, then = info.checksums or {}, before.checksums or {}
    if before.sizes:  # Other labels, groups or times may give other places, in equal numbers.
        has_moved = now.get("val: places") != then.get("val: places", now.get("val: places"))
        return has_moved or any((info.sizes or {}).get(n) != before.sizes.get(n) for n in _CUT)
    # A fork with other data keys. A source of another size is taken for other data.
    is_same_source = now.get("train: source size") == then.get("train: source size")
    return is_same_source and now.get("val: places") != then.get("val: places")


def log_splits(info: DataInfo, is_stream: bool) -> None:
    for note in info.notes or ():
        log.info(note)
    sizes = dict(info.sizes or {})
    samples = f"{trained:,} samples" if (trained := sizes.pop("train")) else "a stream"
    held_out = [f"{size:,} as {n}" if size else f"a stream as {n}" for n, size in sizes.items()]
    log.info(
        f"Training on {samples}, and holding out {' and '.join(held_out)}."
        if held_out
        else f"Training on {samples}. None are held out, so nothing is evaluated; data."
        + ("val._target_ names a set." if is_stream else "val_fraction=0.1 would hold out a tenth.")
    )
    if info.val_is_cut_out:
        log.info("The val samples come from the training set; data.val_fraction=0 trains on all.")
    if info.classes and info.class_counts:
        log.info(describe_classes(info.classes, info.class_counts, info.positive))
    for name, found in (info.overlap or {}).items():
        if found["share"]:
            say = log.warning if found["is_leak"] else log.info
            say(f"{found['share']:.2%} of the {name} samples are in the training set too.")


def _held_out_splits(source: Source, splits: Splits, uncut: Splits, found: DataInfo) -> Splits:
    """Those to evaluate a stored run on. A part of the training set must be the run's val."""
    data, known = source.data, cast(DataInfo, source.known)
    held_out = {name: splits[name] for name in splits if name != "train"}
    naming = "data.test._target_, data.test_path or data.root, as the source takes it."
    # A run without checksums of its splits has only the one over all of them.
    telling = "all" if not known.checksums and known.sizes in (None, found.sizes) else "val"
    has_changed = telling in found.changed_parts(known) and not data.allow_changed
    if found.val_is_cut_out and (has_changed or _is_cut_anew(found, known)):
        if not source.is_other:
            raise UserError(
                "the training data or its cut has changed since the run, so the val split would "
                "overlap with samples that the run has trained on.\nRestore it, or evaluate "
                f"held-out data only, with data.val_fraction=0. Name any other in {naming}"
            )
        del held_out["val"]
    if not held_out and source.is_other and found.changed_parts(known):
        return {"test": uncut["train"]}  # A plain folder of classes is evaluated whole.
    if not held_out:
        raise UserError(f"there is no held-out data to evaluate on.\nName some in {naming}")
    return held_out
