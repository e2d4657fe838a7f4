//! Getting from a fresh clone to a build. `make test-downstream` has the slow checks.

mod installer;
mod versions;
