"""Turning a launch's secret into a TLS key and certificate.

Before Python 3.13, `ssl` cannot authenticate by a shared secret. So each process derives the same
key from it, signs the same certificate with that, and trusts no other.
"""

import hashlib
from datetime import datetime

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from pytest_ddp._multinode.secret import Secret
from pytest_ddp._protocol.cluster import Credentials


def derive_credentials(secret: Secret, launch_name: str) -> Credentials:
    """Return credentials that are equal in all processes, since Ed25519 signs without chance."""
    # scrypt makes it costly to guess a short secret from the certificate.
    salt = f"pytest-ddp {launch_name}".encode()
    key = Ed25519PrivateKey.from_private_bytes(
        hashlib.scrypt(secret.value, salt=salt, n=1 << 14, r=8, p=1, dklen=32)
    )
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "pytest-ddp")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=1,
        # Valid whatever a node's clock says.
        not_valid_before=datetime(1970, 1, 1),
        not_valid_after=datetime(9999, 12, 31),
    ).sign(key, algorithm=None)
    pem = serialization.Encoding.PEM
    return Credentials(
        certificate.public_bytes(pem).decode(),
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    )
