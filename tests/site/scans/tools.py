"""A tool that takes a file, for the sites that install this app."""

import hashlib

from django.core.files.uploadedfile import UploadedFile

from mcp_tools import Hint, tool


@tool(annotations=Hint.READ_ONLY)
def weigh(scan: UploadedFile) -> str:
    """Give a file's name and checksum."""
    return f"{scan.name} {hashlib.sha256(scan.read()).hexdigest()}"
