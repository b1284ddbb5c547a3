"""Serves saved graphs in a process that did not trace them."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, TimeoutError

import paddle

import serveops
from serveops.backends import faults
from serveops.testing.devices import PaddleDevice
from tests.paddle import graphs


def open_predictor(prefix, device):
    config = paddle.inference.Config(f"{prefix}.json", f"{prefix}.pdiparams")
    config.disable_glog_info()
    if device.defers_faults:
        config.enable_use_gpu(64, device.place.gpu_device_id())
    return paddle.inference.create_predictor(config)


def run_predictor(prefix, place, *batches):
    """Returns each batch's results, and the message of `check`. A batch maps names to arrays."""
    device = PaddleDevice(place)
    serveops.load(paddle.empty([0]))
    predictor = open_predictor(prefix, device)
    results = []
    for batch in batches:
        outputs = predictor.run(
            [device.to_tensor(batch[name]) for name in predictor.get_input_names()]
        )
        results.append([output.numpy() for output in outputs])
    try:
        serveops.check()
    except ValueError as fault:
        return results, str(fault)
    return results, None


class PredictorProcess:
    """Serves many graphs in one subprocess, since importing Paddle is slower than serving one."""

    def __init__(self):
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.fault = None
        faults.register_reader(self._take_fault)

    def _take_fault(self, wait):
        fault, self.fault = self.fault, None
        return fault

    def serve_batches(self, prefix, device, *batches):
        place = device.name.removeprefix("paddle:")
        try:
            results, self.fault = self.pool.submit(run_predictor, prefix, place, *batches).result(
                300
            )
        except TimeoutError:  # Otherwise a hang would stop the whole suite.
            for process in self.pool._processes.values():
                process.kill()
            raise
        return results

    def make_mode(self, prefix, device):
        def save_and_serve_graph(function, arguments):
            step, tensors = graphs.bind_constants(function, arguments)
            graphs.save_graph(step, tensors, prefix)
            batch = {name: tensor.numpy() for name, tensor in tensors.items()}
            return [
                device.to_tensor(result) for result in self.serve_batches(prefix, device, batch)[0]
            ]

        return save_and_serve_graph
