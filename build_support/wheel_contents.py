"""The platform and releases that the prebuilt wheel supports, as listed in docs/install.md."""

PLATFORM = "manylinux_2_34_x86_64"
# torch does not guarantee its C++ ABI even between patch releases.
TORCH_RELEASES = ("2.11.0", "2.12.0", "2.12.1", "2.13.0", "2.14.0", "2.14.1", "2.15.0", "2.16.0")
PADDLE_RELEASES = ("3.3.0", "3.3.1")
