import os

import pytest

from flame_sdk import Runner, SetupError, TaskError


@pytest.fixture
def runner():
    with Runner(workers=0) as runner:
        yield runner


def test_no_workers_run_calls_here_on_copies(runner):
    original = [1]
    service = runner.service(original)
    service.append(runner.service(os.getpid)())
    service.append(runner.put_object(3))
    assert (service.copy().get(), original) == ([1, os.getpid(), 3], [1])


def test_an_error_waits_in_its_future_and_passes_to_dependents(runner):
    future = runner.service(abs)(runner.service(lambda: int("x"))())
    with pytest.raises(TaskError) as caught:
        future.get()
    assert isinstance(caught.value.__cause__, ValueError)


def test_ctrl_c_is_not_taken_for_a_failed_call(runner):
    def interrupted():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        runner.service(interrupted)()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"workers": -1}, "workers must be"),
        ({"workers": True}, "workers must be"),
        ({"name": "a/b"}, "without a slash"),
        ({"dependencies": "scipy"}, "must be a list"),
        ({"backend": "locl"}, "Did you mean 'local'"),
        ({"address": "127.0.0.1:1"}, "takes no address"),
    ],
)
def test_a_bad_argument_is_explained(options, words):
    with pytest.raises(SetupError, match=words):
        Runner(**options)


def test_the_environment_gives_the_default_number_of_workers(monkeypatch):
    monkeypatch.setenv("FLAME_WORKERS", "0")
    with Runner() as runner:
        assert runner.workers == 0
    monkeypatch.setenv("FLAME_WORKERS", "many")
    with pytest.raises(SetupError, match=r"FLAME_WORKERS must be.*'many'"):
        Runner()
