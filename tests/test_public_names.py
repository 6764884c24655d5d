import inspect

import pytest

import clkernels as ck
import cltrain

PACKAGES = ck, ck.analysis, ck.curvature, ck.integrations, ck.nn, ck.objective, ck.optim
PACKAGES += cltrain, cltrain.methods


@pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.__name__)
def test_every_public_class_and_function_has_a_docstring(package):
    public = [getattr(package, name) for name in package.__all__]
    defined = [x for x in public if inspect.isclass(x) or inspect.isfunction(x)]
    assert defined
    assert [x.__name__ for x in defined if not x.__doc__] == []
