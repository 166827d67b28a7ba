"""Episodes of several turns: environments, tools, a budget for the whole episode, and its token-exact history."""

from rollout.agents.agent import Agent
from rollout.agents.environments import Environment, Reply, Step, ToolEnvironment
from rollout.agents.planning import Workflow

__all__ = ["Agent", "Environment", "Reply", "Step", "ToolEnvironment", "Workflow"]
