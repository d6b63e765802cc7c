"""Learning rules, by their textbook names."""

from torchtd.rules.base import Rule, TraceRule, Transition
from torchtd.rules.monte_carlo import MonteCarlo
from torchtd.rules.q_learning import QLearning
from torchtd.rules.sarsa import Sarsa
from torchtd.rules.td import TD

__all__ = ["TD", "MonteCarlo", "QLearning", "Rule", "Sarsa", "TraceRule", "Transition"]
