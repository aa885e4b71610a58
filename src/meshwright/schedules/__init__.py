"""Pipeline schedules as plain data: who does what in which order, when, and with which messages."""

from meshwright.schedules.actions import Action, Phase, Schedule
from meshwright.schedules.messages import Instruction, Receive, Release, Send, instructions
from meshwright.schedules.schedule import SCHEDULES, default_chunks, make_schedule, register_schedule
from meshwright.schedules.simulation import Slot, simulate

__all__ = [
    "SCHEDULES",
    "Action",
    "Instruction",
    "Phase",
    "Receive",
    "Release",
    "Schedule",
    "Send",
    "Slot",
    "default_chunks",
    "instructions",
    "make_schedule",
    "register_schedule",
    "simulate",
]
