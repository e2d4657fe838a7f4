//! The back end or device that a user asks for.

use std::{fmt, str::FromStr};

use crate::device::{AnyDevice, Backend};
use crate::error::{Error, ErrorKind, Result};

/// The environment variable that holds a preference.
pub(super) const VARIABLE: &str = "TYPETORCH_DEVICE";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Preference {
    pub backend: Backend,
    /// `None` takes the back end's first device that works.
    pub index: Option<usize>,
}

impl Preference {
    /// Reads the variable's value, in which blank means no preference.
    pub fn from_setting(text: &str) -> Result<Option<Self>> {
        if text.trim().is_empty() { Ok(None) } else { text.parse().map(Some) }
    }
}

impl FromStr for Preference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let Some((name, index)) = text.split_once(':') else {
            return Ok(Self { backend: text.parse()?, index: None });
        };
        let backend = name.parse()?;
        let highest = if backend == Backend::Mps { 0 } else { AnyDevice::MAX_INDEX };
        match index.trim().parse() {
            Ok(index) if index <= highest => Ok(Self { backend, index: Some(index) }),
            _ => Err(Error::new(
                ErrorKind::Unavailable,
                format!(
                    "the index in {text:?} makes no sense for {backend}: \
                     leave it out, or write a number no higher than {highest}"
                ),
            )),
        }
    }
}

impl fmt::Display for Preference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.backend.name().to_ascii_lowercase())?;
        self.index.map_or(Ok(()), |index| write!(f, ":{index}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spelling_is_forgiving() {
        for (text, backend, index) in [
            ("CUDA:1", Backend::Cuda, Some(1)),
            (" cuda ", Backend::Cuda, None),
            ("ROCm : 2\n", Backend::Rocm, Some(2)),
            ("AMDGPU", Backend::Rocm, None),
            ("Metal", Backend::Mps, None),
            ("hip", Backend::Rocm, None),
            ("cpu:3", Backend::Cpu, Some(3)),
            ("mps:0", Backend::Mps, Some(0)),
            ("xpu", Backend::Xpu, None),
            ("oneapi", Backend::Xpu, None),
        ] {
            let preference = Preference { backend, index };
            assert_eq!(Preference::from_setting(text), Ok(Some(preference)));
            assert_eq!(preference.to_string().parse(), Ok(preference));
        }
        assert_eq!(Preference::from_setting(" "), Ok(None));
    }

    #[test]
    fn a_senseless_index_is_reported() {
        for text in ["mps:1", "cuda:-1", "cuda:256", "cuda:", "cpu:one", "cuda:0,1"] {
            let error = text.parse::<Preference>().unwrap_err().to_string();
            assert!(error.contains("makes no sense") && error.contains(text), "{error}");
        }
    }
}
