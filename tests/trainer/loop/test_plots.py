from anyrank.trainer.reports import plots
from tests.support import SMOOTH


def test_a_picture_that_cannot_be_drawn_does_not_fail_the_run(train, monkeypatch, capsys):
    monkeypatch.setattr(plots, "plot_curves", lambda *_: 1 / 0)
    assert train(*SMOOTH, "trainer.plot=true").status == "finished"
    assert "cannot draw curves.png: division by zero" in capsys.readouterr().out
