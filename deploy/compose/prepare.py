"""Make the token, the passwords and the bucket of docker-compose.yml.

Invariant: nothing that exists is replaced, so every `up` may run this.
"""

import os
import secrets
import sys
from pathlib import Path

from tailrace_core.home import cluster_token

passwords, bucket = map(Path, sys.argv[1:])

os.umask(0o077)
cluster_token(create=True)
for name in ("s3", "postgres"):
    if not (passwords / name).exists():
        draft = passwords / "draft"
        draft.write_text(secrets.token_hex(20))
        draft.rename(passwords / name)
# MinIO takes a folder on its one drive for a bucket.
bucket.mkdir(exist_ok=True)
