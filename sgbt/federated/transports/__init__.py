"""Transports carry bytes between the coordinator and the sites, and do not interpret them."""

from sgbt.federated.transports.base import Transport

__all__ = ["Transport"]
