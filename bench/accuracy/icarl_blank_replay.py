"""Split MNIST's iCaRL with replayed images that have lost their pixels, as in the published run."""

from bench.accuracy.split_mnist import command_line
from bench.accuracy.study import Study, figures
from bench.rows import Table
from cltrain.data.samples import Samples
from cltrain.data.tasks import Task
from cltrain.methods.icarl import ICaRL


class BlankReplay(ICaRL):
    """The memory itself, and so the class means, keep the true images."""

    def training_samples(self, task: Task) -> Samples:
        if not len(self.memory):
            return task.train
        held = self.memory.samples()
        return task.train + Samples(held.inputs // 255, held.labels)


if __name__ == "__main__":
    study = Study(__doc__, ["test"])
    study.arguments.runs /= "icarl-blank-replay"
    method = "bench.accuracy.icarl_blank_replay:BlankReplay"
    options = {"preset": "mnist-icarl-500", "method": method}
    runs = study.run(options, range(5))
    Table("split_mnist").add(options=command_line(options), **figures(runs), published="")
