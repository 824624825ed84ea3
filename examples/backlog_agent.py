from elastic.bench import Action, Agent, Observation


class HalfOfDemand(Agent):
    """Half of what the jobs could use, at their recent peak."""

    def decide(self, seen: Observation) -> Action:
        peak = max(moment.demand for moment in seen.history[-8:])
        return Action.towards(peak / 2, seen, f"demand has lately reached {peak}")
