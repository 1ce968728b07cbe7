"""Certificates from the job's token. Every holder derives the same authority, and signs its own key."""

from dataclasses import dataclass, field
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from moniqua.tokens import Token

SERVER_NAME = "moniqua"  # every node answers to it, so that bare IP addresses work
_P256_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551
# A device without a clock battery boots in 1970.
_VALID = datetime(1960, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class Certificates:
    """The fleet's certificate authority, and one node's certificate and private key, all as PEM."""

    authority: bytes
    own: bytes
    key: bytes = field(repr=False)


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


def issue(token: Token) -> Certificates:
    # The material is longer than the key, so that reducing it modulo the curve's order adds no bias.
    material = HKDF(hashes.SHA256(), 48, salt=None, info=b"moniqua authority 1").derive(token.secret)
    signer = ec.derive_private_key(int.from_bytes(material) % (_P256_ORDER - 1) + 1, ec.SECP256R1())
    key, issuer = ec.generate_private_key(ec.SECP256R1()), _name("Moniqua job")

    def sign(subject: x509.Name, owner: ec.EllipticCurvePrivateKey) -> bytes:
        builder = (
            x509.CertificateBuilder(issuer, subject, owner.public_key(), x509.random_serial_number(), *_VALID)
            .add_extension(x509.BasicConstraints(ca=owner is signer, path_length=None), critical=True)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]), critical=False)
        )
        return builder.sign(signer, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return Certificates(sign(issuer, signer), sign(_name(SERVER_NAME), key), private)
