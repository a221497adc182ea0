import subprocess
import sys

EXTRAS = ["cryptography", "filelock", "flwr", "matplotlib", "onnx", "pandas", "polars", "xgboost"]


def test_estimators_fit_without_any_extra():
    code = f"""
import sys
sys.modules.update(dict.fromkeys({EXTRAS}))
import sgbt, sgbt.flower, sgbt.io, sgbt.metrics
for estimator_class in (sgbt.SGLBRegressor, sgbt.FederatedGBDTRegressor):
    print(estimator_class(n_estimators=2).fit([[0], [1]], [3, 3]).predict([[0]]).round(6))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["[3.]"] * 2
