"""Reinforcement learning on the one batch path: trajectories, rewards and GRPO."""
