"""Write a FLARE job in jobs/study."""

from sgbt import FederatedGBDTClassifier
from sgbt.nvflare import export_job

export_job(
    FederatedGBDTClassifier(),
    "jobs/study",
    sites=["north", "east", "west"],
    output_directory="/srv/study",
)
