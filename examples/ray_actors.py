"""Ray actors on one node exchange a handle, and then share the tensor.

With a GPU, give both actors a fraction of the same one, so that Ray leaves it visible to both.
"""

import ray
import torch
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import xipc


@ray.remote
class Worker:
    def __init__(self):
        self.dev = xipc.open()

    def share(self):
        self.tensor = torch.from_dlpack(self.dev.empty(4, "float32")).fill_(1)
        return self.dev.export(self.tensor)

    def double(self, handle):
        return self.dev.import_(handle, framework="torch").mul_(2).tolist()

    def read(self):
        return self.tensor.tolist()


def main():
    gpu = 0.5 if ray.cluster_resources().get("GPU") else 0
    group = ray.util.placement_group([{"CPU": 1, "GPU": 2 * gpu}], strategy="STRICT_PACK")
    together = PlacementGroupSchedulingStrategy(group)
    on_one_node = Worker.options(num_cpus=0.5, num_gpus=gpu, scheduling_strategy=together)
    owner, user = on_one_node.remote(), on_one_node.remote()
    ray.get(user.double.remote(owner.share.remote()))
    print("the owner sees", ray.get(owner.read.remote()))


if __name__ == "__main__":
    ray.init()
    main()
