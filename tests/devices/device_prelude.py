"""Run after `framework_prelude`: tells each framework of `device`."""

os.environ["ACCELERATE_TORCH_DEVICE"] = os.environ["KERAS_TORCH_DEVICE"] = f"{device.type}:0"


def on_the_device(L):
    """Arguments for Lightning's trainer."""
    if device.type != "standin":
        return {"accelerator": device.type, "devices": 1}
    L = getattr(L, "pytorch", L)

    class StandIn(L.accelerators.CPUAccelerator):
        def setup_device(self, device):
            pass

    return {"strategy": L.strategies.SingleDeviceStrategy("standin:0", StandIn())}


def keras_model_on_the_device():
    model = keras_model()
    keras.src.backend.IS_THREAD_SAFE = False  # or its own callbacks read the device from threads of its own
    assert model.weights[0].value.device.type == device.type
    return model
