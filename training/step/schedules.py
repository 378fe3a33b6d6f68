"""Learning rates as pure functions of the step, evaluated inside the graph."""

import math

import tensorflow as tf

from polytag.settings.clock import Clock
from polytag.settings.config import TrainingConfig

_MAX_DECAYS = 4


def _epoch(clock: Clock, step: tf.Tensor) -> tf.Tensor:
    later = 1 + tf.floor((step - clock.first_epoch) / clock.later_epochs)
    return tf.where(step < clock.first_epoch, tf.zeros_like(step), later)


def _start_of_epoch(clock: Clock, step: tf.Tensor) -> tf.Tensor:
    epoch = _epoch(clock, step)
    return tf.minimum(epoch, 1) * clock.first_epoch + tf.maximum(epoch - 1, 0) * clock.later_epochs


def _power(base: float, exponent: tf.Tensor) -> tf.Tensor:
    return tf.pow(tf.constant(base, tf.float64), exponent)


def _warmed_up(config: TrainingConfig, step: tf.Tensor, start: float, rate: tf.Tensor) -> tf.Tensor:
    rising = start + (config.lr - start) * step / max(config.warmup, 1)
    return tf.where(step < config.warmup, rising, rate)


def _piecewise(config: TrainingConfig, clock: Clock, step: tf.Tensor) -> tf.Tensor:
    stairs = tf.floor(step / config.lr_warmup_decay_step)
    warm = config.lr_warmup * _power(config.lr_warmup_decay_factor, stairs)
    spacing = config.lr_decay_epochs
    points = [
        clock.step_at(spacing * count) if spacing else config.lr_decay_step * count
        for count in range(1, _MAX_DECAYS + 1)
    ]
    decays = tf.reduce_sum(tf.cast(step > tf.constant(points, tf.float64), tf.float64))
    return tf.where(step < config.warmup, warm, config.lr * _power(config.lr_decay_factor, decays))


def cosine_cycles(config: TrainingConfig, clock: Clock) -> list[tuple[int, int]]:
    """(first step, length) of each cycle that starts within the run."""

    def after(step: int, steps: float, epochs: float) -> int:
        return clock.step_at(clock.epoch_at(step) + epochs) if epochs else step + round(steps)

    cooldown = (config.lr_cooldown_steps, config.lr_cooldown_epochs)
    start = config.warmup
    if not (config.lr_cycle_steps or config.lr_cycle_epochs):
        resting = after(config.max_iter, *cooldown) - config.max_iter
        return [(start, max(1, config.max_iter - resting - start))]
    cycles: list[tuple[int, int]] = []
    while start < config.max_iter or not cycles:
        growth = config.lr_cycle_growth ** len(cycles)
        end = after(start, config.lr_cycle_steps * growth, config.lr_cycle_epochs * growth)
        cycles.append((start, max(1, end - start)))
        start = after(sum(cycles[-1]), *cooldown)
    return cycles


def _cosine(config: TrainingConfig, clock: Clock, step: tf.Tensor) -> tf.Tensor:
    if config.lr_per_epoch:
        step = _start_of_epoch(clock, step)
    cycles = tf.constant(cosine_cycles(config, clock), tf.float64)
    cycle = tf.maximum(tf.reduce_sum(tf.cast(step >= cycles[:, 0], tf.int32)) - 1, 0)
    fraction = tf.minimum((step - cycles[cycle, 0]) / cycles[cycle, 1], 1)
    peak = (config.lr - config.lr_min) * _power(config.lr_peak_decay, tf.cast(cycle, tf.float64))
    rate = config.lr_min + peak * (1 + tf.cos(math.pi * fraction)) / 2
    return _warmed_up(config, step, config.lr_min, rate)


def _exponential(config: TrainingConfig, clock: Clock, step: tf.Tensor) -> tf.Tensor:
    since_warmup = _epoch(clock, step) - clock.epoch_at(config.warmup)
    rate = tf.maximum(config.lr * tf.exp(-config.lr_decay_rate * since_warmup), config.lr_min)
    return _warmed_up(config, _start_of_epoch(clock, step), config.lr_min, rate)


def _milestones(config: TrainingConfig, clock: Clock, step: tf.Tensor) -> tf.Tensor:
    reached = _epoch(clock, step) >= tf.constant(config.lr_milestones, tf.float64)
    rate = config.lr * _power(config.lr_decay_factor, tf.reduce_sum(tf.cast(reached, tf.float64)))
    final = config.lr * config.lr_decay_factor ** len(config.lr_milestones)
    return _warmed_up(config, _start_of_epoch(clock, step), final, rate)


_SCHEDULES = {
    "piecewise": _piecewise,
    "cosine": _cosine,
    "exponential": _exponential,
    "milestones": _milestones,
}


def learning_rate(config: TrainingConfig, clock: Clock, step: tf.Tensor) -> tf.Tensor:
    """The rate of the update that starts at `step`. float32 could not count a long run's steps."""
    rate = _SCHEDULES[config.lr_schedule](config, clock, tf.cast(step, tf.float64))
    return tf.cast(rate, tf.float32)
