import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from flame_rl.rollout.info_totals import InfoTotals
from flame_rl.spaces import infos as module

NUMBERS = st.sampled_from([0.5, -2.0, np.float64(3), np.float32(1.5), 7, True, float("nan")])
FLOATS = st.sampled_from([0.5, -2.0, 4.0])
ROWS = st.one_of(
    st.lists(row, min_size=3, max_size=3)
    for values in (FLOATS, NUMBERS)
    for terms in [st.fixed_dictionaries({"x": values, "y": values})]
    for keys in [{"a": values, "b": values, "terms": terms}]
    for row in (st.fixed_dictionaries(keys), st.fixed_dictionaries({}, optional=keys))
)
KEYS = ["a", "b", "terms"]


@given(ROWS)
def test_the_quick_paths_give_the_columns_that_reading_each_row_does(infos):
    expected = module.InfoColumns()
    for key in KEYS:
        module._add_row_by_row(expected, key, [info.get(key) for info in infos], {})
    columns = module.keep_infos(infos, KEYS, {})
    assert columns.keys() == expected.keys()
    for key, column in columns.items():
        np.testing.assert_array_equal(column, expected[key], strict=True)


@given(st.lists(ROWS, min_size=1, max_size=4))
def test_totals_count_each_number_that_is_given(steps):
    totals, expected = InfoTotals(KEYS), {}
    counted, ended = np.array([True, True, False]), np.array([True, False, True])
    for infos in steps:
        totals.add(module.keep_infos(infos, KEYS, {}), counted, ended)
        for info, kinds in zip(infos, [("mean", "final"), ("mean",), ()], strict=True):
            for name, value in module.flattened(info, "info"):
                for kind in kinds if not np.isnan(value) else ():
                    expected.setdefault(f"{name}_{kind}", []).append(float(value))
    found = {name: total.tolist() for name, total in totals.totals.items() if total[1]}
    assert found == {name: [sum(values), len(values)] for name, values in expected.items()}
