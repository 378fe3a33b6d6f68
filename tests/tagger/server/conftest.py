import pytest

from tests.servers import serving


@pytest.fixture(scope="package")
def server(shipped):
    """On the ONNX export."""
    with serving(model_dir=shipped / "onnx", max_body_mb=1, max_megapixels=2) as running:
        yield running


@pytest.fixture
def phone(browser):
    screen = {"width": 320, "height": 640, "deviceScaleFactor": 2, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    yield browser
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
