import os

os.environ.setdefault("ANYATTN_PIPELINE_CACHE", "0")  # Tests leave nothing in the home folder.
