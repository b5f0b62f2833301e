"""Where FastDeploy keeps the table manager."""

from fastdeploy_rocm.eplb.tables import RedundantExpertManger

__all__ = ["RedundantExpertManger"]
