"""Scores of a model's replies. Rewards and evaluation metrics are the same functions."""

from bridge.scores.loading import load_metrics, load_rewards
from bridge.scores.scorer import REWARD, Group, Score, Scorer, mean_scores, score_group

__all__ = ["REWARD", "Group", "Score", "Scorer", "load_metrics", "load_rewards", "mean_scores", "score_group"]
