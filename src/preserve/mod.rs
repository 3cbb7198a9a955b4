//! Relocation targets and hints, recovered from a link's objects or read from a sidecar.
