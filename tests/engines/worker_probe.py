"""Runs in each of vLLM's workers."""

import json
import sys
from pathlib import Path


class Probe:
    def probe(self):
        """For each parameter of 1 KiB or more, its address and its read-only shared file, or 0."""
        model, shared = self.model_runner.get_model(), []
        for line in Path("/proc/self/maps").read_text().splitlines():
            span, access, _, _, inode, *path = line.split()
            if access == "r--s" and "memfd:xipc" in "".join(path):
                shared.append((*(int(each, 16) for each in span.split("-")), int(inode)))
        addresses = {
            n: each.data_ptr() for n, each in model.named_parameters() if each.nbytes >= 1024
        }
        files = [next((i for a, b, i in shared if a <= at < b), 0) for at in addresses.values()]
        found = {"addresses": addresses, "files": files, "mapped": len(shared)}
        found["direct"], found["imported"] = hasattr(model, "_ckpt_owner"), "xipc" in sys.modules
        return json.dumps(found)
