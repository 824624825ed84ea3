"""Every number that the `greedy` policies decide by."""

from typing import NamedTuple


class GreedyParameters(NamedTuple):
    """Users can set the first four. Each field ends with where its value came from.

    - Tuned: searched for on the first four workloads of Pollux and of Sia.
    - Logs: chosen on replays of the Philly and ITP logs, which have large clusters.
    - Chosen: a round figure that keeps a rule's intent, or that bounds the cost of a round.
    """

    priority_exponent: float = 0.18
    """A job's weight falls with its work left to this power, so short jobs come first. Tuned."""
    horizon_s: float = 360.0
    """The time within which a new placement must repay its restart. Tuned."""
    least_gain: float = 0.08
    """The share that a move must gain beyond its restart. Tuned."""
    headroom: float = 0.04
    """The share of the pool that running jobs leave free for newcomers. Logs."""

    # Guessing a job's work left.
    prior_hazard: float = 0.085
    """The share of jobs that end in each bin of a life table, until some have ended. Tuned."""
    prior_jobs: float = 0.035
    """How many real jobs that prior counts for. Tuned."""
    least_share_left: float = 0.3
    """The guess falls as a job works through a bin, but not below this share of it. Tuned."""
    unshared_exponent: float = 0.45
    """The exponent with which work left is averaged, when no job may learn from another. Tuned."""
    least_left_s: float = 150.0
    """Added to each job's work left, since no guess is sharper than this. Tuned."""

    # The price of congestion, which sets a job's weight.
    price_per_job: float = 0.34
    """What holding the whole pool costs in others' waiting, for each job in the pool. Tuned."""
    jobs_to_come: float = 0.85
    """The jobs that are expected to arrive and outlast any present one. Tuned."""
    trust_in_order: float = 0.9
    """How far the order of the jobs' guessed lengths is believed. Tuned."""
    unshared_trust_in_order: float = 0.3
    """The same, when no job may learn from another. Tuned."""
    gpu_speed_exponent: float = 0.7
    """A GPU's price grows with its speed to this power, so less than in proportion. Tuned."""
    waste_exponent: float = 0.45
    """A job's weight falls with its GPUs per unit of speed-up, to this power. Tuned."""

    # The utility of a count of GPUs.
    shortest_run_s: float = 28.0
    """No job bids for a speed at which it would be over in less than this. Tuned."""
    start_bonus: float = 2.5
    """What running at all is worth, as a speed-up. Tuned."""
    start_margin: float = 1.04
    """A waiting job's utility is divided by this, or it would displace its equal. Tuned."""
    first_restart_share: float = 0.9
    """The share of its restart delay that is counted against a job's start. Tuned."""
    horizon_per_restart: float = 1.6
    """The horizon grows by so many restart delays, so slow starters are moved less. Tuned."""
    exploring_restarts: float = 30.0
    """A job with work left for so many restarts can afford to try an uncertain layout. Tuned."""
    optimism_sigmas: float = 0.35
    """How much quicker such a job takes communication to be; up to thrice for long ones. Tuned."""
    patience_s: float = 4 * 86_400.0
    """A wait of this long outweighs any difference in length, so no job starves. Chosen."""
    protected_share: float = 0.25
    """A job that has waited keeps its claim for this share of the wait after it starts. Chosen."""

    # When a job is valued again, if nothing happens to it.
    least_review_s: float = 600.0
    """The least time between two reviews of a running job. Chosen."""
    review_slack_s: float = 60.0
    """In a pool with headroom, a review may wait so long for a round that is due anyway. Chosen."""
    review_ages: float = 3.0
    """A running job is next reviewed after this multiple of its age. Chosen."""
    review_ages_with_headroom: float = 7.0
    """The same in a large pool, where trades revalue jobs often enough. Logs."""
    batch_review_ages: float = 0.25
    """The same for a job with a range of batches, whose best batch drifts as it trains. Chosen."""
    least_crowd_change: float = 0.1
    """All jobs are valued again when their count changes by this share, in a small pool. Chosen."""
    crowd_change_per_job: float = 0.002
    """In a large pool that is dear, so the share is this much for each job. Logs."""
    most_crowd_change: float = 0.4
    """The most that the share can be. Logs."""

    # Trading.
    least_outbid: float = 1.3
    """A buyer must bid this multiple of a seller's price, since the seller restarts too. Tuned."""
    outbid_per_headroom_gpu: float = 0.24
    """The multiple grows with the headroom, since GPUs then soon come free. Logs."""
    most_outbid: float = 16.0
    """The most that the multiple can be. Logs."""
    most_refusals: int = 2
    """The failed purchases after which a round stops looking at one book of bids. Chosen."""

    # Placing.
    count_ratio: float = 1.25
    """Each count of GPUs that is considered is about this multiple of the last. Chosen."""
    least_layout_gain: float = 1.02
    """More GPUs or nodes must be this much faster, or noise in a profile would choose. Chosen."""
    least_batch_gain: float = 1.01
    """A new batch must be this much faster, or the batch would flap. Tuned."""
    least_defragment_gain: float = 0.05
    """The share of goodput lost to fragmentation for which another job may be moved. Chosen."""
    most_recalled: int = 8
    """The sidelined jobs of one shape that may bid again in one round. Chosen."""

    # Choosing between pools.
    other_pool_margin: float = 1.09
    """A move to another pool must gain this multiple, beyond what any move must. Tuned."""
    outsider_premium: float = 1.1
    """A job from another pool pays this multiple for GPUs that a job holds. Tuned."""
    least_gpu_speed_change: float = 0.1
    """Reports must move the log of a GPU's speed by this much to count. Chosen."""
    quoted_jobs: int = 31
    """The jobs of each book of bids or asks from which a pool's prices are taken. Chosen."""
    most_considered: int = 24
    """The jobs that are considered for another pool in one round. They take turns. Chosen."""
    most_moves: int = 4
    """The jobs that may change pools in one round. Chosen."""
