import gc
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flame_sdk import (
    FlameError,
    FlameErrorCode,
    ObjectRef,
    TaskError,
    get_object,
    patch_object,
    put_object,
    update_object,
)
from process_watch import open_files, own_megabytes, until


def everything(base, deltas):
    return [base, *deltas]


def bare(ref):
    """What names an object without keeping it alive."""
    return ref.endpoint, ref.key


def is_freed(name):
    try:
        get_object(ObjectRef(*name))
    except FlameError as error:
        return error.code == FlameErrorCode.NOT_FOUND
    return False


def test_a_top_level_ref_arrives_as_its_value_and_a_nested_one_as_a_ref(runner):
    ref = runner.put_object({"a": 1})
    look = runner.service(lambda top, nested, named: (top, named, nested[0], get_object(nested[0])))
    assert look(ref, [ref], named=ref).get() == ({"a": 1}, {"a": 1}, ref, {"a": 1})


def test_a_task_that_changes_its_argument_changes_nobody_elses(runner):
    def spoil(array):
        array += 1
        return array[0]

    service = runner.service(spoil)
    for size in (10, 200_000):
        for source in (runner.put_object(np.zeros(size)), runner.service(np.zeros)(size)):
            assert runner.get([service(source) for _ in range(6)]) == [1] * 6


@pytest.mark.parametrize(
    "array",
    [
        np.arange(300_000.0).reshape(600, 500).T,
        np.arange(600_000)[::2],
        np.zeros((0, 3)),
        np.array(3, np.float16),
        np.array([{"a": 1}, None]),
        np.arange(100_000).astype("datetime64[s]"),
    ],
    ids=["fortran", "strided", "empty", "scalar", "objects", "dates"],
)
def test_arrays_come_back_equal_and_writable(runner, array):
    back = runner.service(lambda array: array)(array).get()
    np.testing.assert_array_equal(back, array, strict=True)
    assert back.flags.writeable


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from(["patch", "update", "read"]), st.booleans())))
def test_the_store_behaves_as_a_list_from_the_driver_and_from_tasks(runner, steps):
    def act(verb, refs, value):
        if verb == "read":
            return get_object(refs[0], everything)
        return {"patch": patch_object, "update": update_object}[verb](refs[0], value).version

    ref, model, service = put_object("shared/model", "base"), ["base"], runner.service(act)
    version = ref.version
    for value, (verb, in_task) in enumerate([*steps, ("read", True), ("read", False)]):
        outcome = service(verb, [ref], value).get() if in_task else act(verb, [ref], value)
        if verb == "read":
            assert outcome == model
        else:
            model, version = [*model, value] if verb == "patch" else [value], version + 1
            assert outcome == version
    assert get_object(ref) == model[0]


def test_patches_from_many_tasks_are_all_kept(runner):
    ref = put_object("shared/replay", "base")
    add = runner.service(lambda task: [patch_object(ref, (task, n)) for n in range(25)])
    runner.wait([add(task) for task in range(8)])
    deltas = get_object(ref, lambda _, deltas: deltas)
    assert sorted(deltas) == [(task, n) for task in range(8) for n in range(25)]


def test_repeated_reads_give_the_same_objects_and_add_only_new_deltas(runner):
    def read_twice():
        ref = patch_object(put_object("shared/cached", [0]), [1])
        first = get_object(ref, everything)
        second = get_object(patch_object(ref, [2]), everything)
        return first[0] is second[0] is get_object(ref), first[1] is second[1], second

    assert read_twice() == runner.service(read_twice)().get() == (True, True, [[0], [1], [2]])


def test_an_object_made_in_a_task_outlives_the_executor(open_runner):
    runner = open_runner()
    [ref] = runner.service(lambda: [put_object("own/made", np.ones(200_000))])().get()
    with pytest.raises(FlameError):
        runner.service(os._exit, retries=0)(1).get()
    assert runner.service(np.sum)(ref).get() == 200_000


def test_an_unnamed_object_goes_with_its_last_ref(runner):
    future = runner.service(repr)(1)
    refs = [runner.put_object("weights"), future.ref()]
    names = list(map(bare, refs))
    assert runner.service(lambda top, nested: top + get_object(nested[1]))(refs[0], refs).get()
    assert not any(map(is_freed, names))
    del refs, future
    until(lambda: all(map(is_freed, names)))


def test_a_ref_is_alive_in_a_queued_call_another_object_or_an_instance(runner, gate):
    class Keeper:
        def keep(self, refs):
            self.refs = refs

        def read(self):
            return get_object(self.refs[0])

    keeper = runner.service(Keeper())
    keeper.keep([runner.put_object("kept")]).wait()
    outer = runner.put_object([runner.put_object("inner")])
    queued = runner.service(lambda x, _: x)(runner.put_object("sent"), runner.service(gate.hold)())
    gc.collect()
    gate.open()
    assert runner.get([keeper.read(), queued]) == ["kept", "sent"]
    assert get_object(get_object(outer)[0]) == "inner"


def test_a_named_object_stays_until_its_runner_closes(open_runner):
    runner = open_runner("app")
    name = bare(put_object("app/shared", 5))
    assert runner.service(lambda: get_object(ObjectRef(*name)))().get() == 5
    runner.close()
    until(lambda: is_freed(name))


def test_a_missing_object_is_not_found_in_a_task_too(runner):
    with pytest.raises(TaskError) as caught:
        runner.service(len)(ObjectRef("flame://other", "no/such")).get()
    assert caught.value.__cause__.code == FlameErrorCode.NOT_FOUND


def test_a_value_where_a_ref_was_meant_is_explained(runner):
    with pytest.raises(TaskError, match="put it in a list"):
        runner.service(get_object)(runner.put_object(1)).get()


def test_memory_descriptors_and_the_store_level_off_under_changing_weights(open_runner, volume):
    runner = open_runner()
    pid = runner.service(os.getpid)().get()
    episode = runner.service(lambda weights, seed: weights[seed])
    names = []

    def usage_after(iterations):
        for iteration in range(iterations):
            # Both the size that goes through shared memory and the size that does not.
            weights = runner.put_object(np.full((100_000, 50_000)[iteration % 2], iteration))
            names.append(bare(weights))
            futures = [episode(weights, seed) for seed in range(volume(10))]
            assert set(runner.get(futures)) == {iteration}
        return np.array([(own_megabytes(p), len(open_files(p))) for p in (os.getpid(), pid)])

    before = usage_after(20)
    megabytes, descriptors = (usage_after(200) - before).max(axis=0)
    assert megabytes < 15  # The weights add up to 120 MB.
    assert descriptors < 8
    until(lambda: all(map(is_freed, names)))
