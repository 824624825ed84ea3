from elastic.sched import Cluster, Policy


class SmallestFirst(Policy):
    """Start the waiting jobs that ask for the fewest GPUs, on half as many if need be."""

    def schedule(self, cluster: Cluster) -> None:
        waiting = [job for job in cluster.jobs if not job.gpus]
        for job in sorted(waiting, key=lambda job: job.request.gpus):
            asked = job.request.gpus
            options = [
                option
                for option in job.scaling.options
                if asked / 2 <= option.gpus <= min(asked, cluster.free_gpus)
            ]
            if options:
                best = max(options, key=lambda option: option.goodput)
                reason = f"{best.gpus} of the {asked} GPUs that it asked for"
                cluster.run(job, best.gpus, best.batch, reason=reason)
