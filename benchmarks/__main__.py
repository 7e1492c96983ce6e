import argparse
import compileall
import json
import os
import tempfile
from dataclasses import asdict
from pathlib import Path

import ckptkit
from benchmarks import (
    chart,
    earlier_release,
    faults,
    fine_tuning,
    growth,
    large_state,
    lightning_attach,
    long_mirror,
    many_ranks,
    many_things,
    mirror,
    nodes,
    object_store,
    replicas,
    status,
    streams,
    trainer_attach,
    training,
)
from benchmarks.harness import Results

SUITES = {
    "save": large_state.saving,
    "restore": large_state.restoring,
    "roll-back": large_state.rolling_back,
    "touched-memory": large_state.restoring_into_touched_memory,
    "memory": large_state.memory,
    "verify": large_state.verifying,
    "commands": large_state.on_a_torch_file,
    "small-tensors": many_things.small_tensors,
    "many-checkpoints": many_things.many_checkpoints,
    "many-parameters": growth.many_parameters,
    "long-lists": growth.long_lists,
    "stall": training.stall,
    "first-stall": training.first_stall,
    "background-memory": training.background_memory,
    "step-cost": training.step_cost,
    "whole-run": training.whole_run,
    "fsdp2": many_ranks.fsdp2,
    "ddp-stall": replicas.stall,
    "coordination": many_ranks.coordination,
    "nodes": nodes.costs,
    "s3": object_store.on_minio,
    "lora": fine_tuning.lora,
    "mirror": mirror.copy_time,
    "mirror-stall": mirror.stall,
    "long-mirror": long_mirror.costs,
    "copy": mirror.beside_rclone,
    "auto-run": mirror.auto_run,
    "status": status.over_many_runs,
    "streams": streams.costs,
    "trainer": trainer_attach.costs,
    "trainer-resume": trainer_attach.resumes,
    "trainer-stream": trainer_attach.stream_resume,
    "lightning": lightning_attach.costs,
    "lightning-resume": lightning_attach.resumes,
    "earlier-release": earlier_release.costs,
    "faults": faults.beside_peers,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Measure ckptkit beside its peers.")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; default: all")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--directory", default=".", help="on the disk to measure; needs 10 GB")
    parser.add_argument("--json", type=Path, help="write every sample here")
    parser.add_argument("--chart", type=Path, help="draw the save and restore suites here")
    parser.add_argument("--minio", default="minio", help="the MinIO program, for the suites that use a store")
    parser.add_argument("--earlier", default="f9c7283", metavar="COMMIT", help="for the earlier-release suite")
    options = parser.parse_args()
    suites = options.suites or list(SUITES)
    if not set(suites) <= set(SUITES) or (options.chart and not {"save", "restore"} <= set(suites)):
        parser.error(f"the suites are {', '.join(SUITES)}, and a chart needs the first two")
    os.environ["RES_OPTIONS"] = "attempts:0"  # or each TCPStore connection asks DNS about the loopback address
    compileall.compile_dir(Path(ckptkit.__file__).parent, quiet=1)  # as pip does, so that no command pays for it
    results = Results(options.rounds, options.minio, options.earlier)
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=options.directory) as root:
        for name in suites:
            SUITES[name](results, Path(root).resolve())
    if options.json:
        options.json.write_text(json.dumps(asdict(results), indent=1))
    if options.chart:
        chart.draw(results.samples, options.chart)
    print(f"\n{sum(target['met'] for target in results.targets)} of {len(results.targets)} targets met")


if __name__ == "__main__":
    main()
