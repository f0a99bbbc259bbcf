"""Run one tokenmill command, and print as JSON where its CPU time went."""

import json
import os
import resource
import sys
import time

from tokenmill import cli
from tokenmill.pipeline.executors.local import LocalExecutor
from tokenmill.pipeline.executors.process import tune_own_process

tune_own_process()

from tokenmill.builder import build_pipeline  # noqa: E402

spent = {"stages": {}}
run_items, plan_build = LocalExecutor.run_items, build_pipeline.plan_build


def workers_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def metered_plan_build(*arguments):
    started = time.thread_time()  # The engine is loading on another thread.
    plan = plan_build(*arguments)
    spent["planning"] = time.thread_time() - started
    return plan


def metered_run_items(executor, job, stage, items, advance):
    spent.setdefault("first stage began", time.process_time())
    before = workers_seconds()
    run_items(executor, job, stage, items, advance)
    spent["stages"][stage.name] = {"items": len(items), "seconds": workers_seconds() - before}
    spent["last stage ended"] = time.process_time()


LocalExecutor.run_items, build_pipeline.plan_build = metered_run_items, metered_plan_build
status = cli.run(sys.argv[1:])
print(json.dumps(spent | {"ended": time.process_time()}), flush=True)
os._exit(status)
