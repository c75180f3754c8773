import time

import pytest

from anyrank.general_util.redaction import is_secret, secret_spans

RANDOM = "q8Zr" * 6


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, RANDOM) for name in ("token", "hf_token", "use_auth_token", "apiKey", "key")),
        *((name, RANDOM) for name in ("OPENAI_KEY", "SECRET_KEY_BASE", "GH_PAT", "HF_TOKEN_2")),
        *((name, "abc") for name in ("password", "PGPASSWORD", "api_key", "client_secret")),
        ("X-Api-Key", "abc"),
        ("AWS_SECRET_ACCESS_KEY", "a/b+c"),
        ("Authorization", "Bearer abc"),
        ("MY_TOKEN", "letters"),
        ("MY_TOKEN", "from-a-file\n"),
        ("token", "Bearer abc"),
        ("password", 1234),
    ],
)
def test_secrets_are_told_by_their_names(name, value):
    assert is_secret(name, value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, RANDOM) for name in ("pad_token", "eos_token", "EOS_TOKEN", "cache_key")),
        *((name, RANDOM) for name in ("tokenizer", "tokens", "token_mixer", "author", "revision")),
        *(("token", value) for value in ("cls", "first_patch", "<|im_end|>", "[CLS]", "▁the", 7)),
        *(("use_auth_token", value) for value in (True, None, "true", "")),
        ("max_tokens", "4096"),
        ("MAX_TOKEN", "4096"),
        ("key_dim", 64),
        ("key", "images"),
        ("key", f"shards/{RANDOM}.tar"),
        ("input_key", "pixel_values"),
        ("TOKEN_FILE", "/home/me/token"),
        ("PWD", "/home/me/project-2"),
        ("secret_size", 100),
        ("low_pass", "butterworth-4"),
        ("file_pat", "*.jpeg"),
    ],
)
def test_names_that_only_look_alike_are_no_secrets(name, value):
    assert not is_secret(name, value)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("postgresql://me:pass/w0rd@db:5432/runs", ["pass/w0rd"]),
        ("https://me:a#b@example.invalid/set@main", ["a#b"]),
        ("https://me:pw@example.invalid/repo.git@v2", ["pw"]),
        ("mysql://me:p@ss@db", ["p@ss"]),
        ("redis://:pw@cache,redis://u:other@spare", ["pw", "other"]),
        (f"https://{RANDOM}@example.invalid/repo.git", [RANDOM]),
        (f"https://example.invalid/a.tar?v=2&sig={RANDOM}&page=3", [RANDOM]),
        ("https://example.invalid/f?sig=ab%2Bc/d1e%3D&sv=1", ["ab%2Bc/d1e%3D"]),
        ("https://example.invalid/f?Expires=17&Signature=ab~cd-1e_f", ["ab~cd-1e_f"]),
        ("https://example.invalid/blurred?sig=0.5&design=two-by-two", []),
        ("host=db password=abc dbname=runs", ["abc"]),
        ("export HF_TOKEN='a b'; export TOKENIZERS_PARALLELISM=false", ["a b"]),
        ("export HF_TOKEN=$(cat ~/.token)", []),
        ("http://example.invalid:8080/user@home", []),
        ("ssh://git@example.invalid:22/repo", []),
        ("docker://ubuntu:24.04@sha256:abc", []),
        ("hf://datasets/me/set@main/a.csv", []),
    ],
)
def test_only_the_secret_part_of_a_text_is_found(text, expected):
    assert [text[start:end] for start, end in secret_spans(text)] == expected


@pytest.mark.parametrize("piece", ["a://b:", "a://b:@", "token=", " token='", "1"])
def test_a_long_text_is_searched_in_linear_time(piece):
    started = time.process_time()
    secret_spans(piece * 20_000 + "@=")
    is_secret(piece * 20_000, piece * 20_000)
    assert time.process_time() - started < 5


def test_a_name_with_a_long_number_inside_is_judged_at_once():
    started = time.process_time()
    assert not is_secret(f"key_{'1' * 27}x", RANDOM)
    assert is_secret(f"api_key_{'1' * 27}_prod", RANDOM)
    assert time.process_time() - started < 1
