"""One Ray actor returns a tensor, and another works on the very same memory.

With a GPU, both actors get a fraction of the same one, so that Ray leaves it visible to both.
Placed apart, the same program would run on a copy.
"""

import ray
import torch
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import xipc

xipc.integrations.ray.register()


@ray.remote
class Worker:
    @ray.method(tensor_transport="xipc")
    def share(self):
        tensor = torch.ones(4, device="cuda" if ray.get_gpu_ids() else "cpu")
        self.tensor = xipc.integrations.torch.share_(tensor)  # a GPU's needs no move
        return self.tensor

    def double(self, tensor):
        return tensor.mul_(2).tolist()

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
