import pytest

from loopjax_experiments import warm_start


@pytest.mark.interpreted
def test_a_warm_start_writes_what_the_reference_does_and_a_cold_one_does_not(capsys):
    warm_start.main()
    cold, warm, reference = (
        line.split(maxsplit=1)[1] for line in capsys.readouterr().out.splitlines()
    )
    assert warm == reference != cold
