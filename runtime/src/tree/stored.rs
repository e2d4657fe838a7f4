//! Plain fields that checkpoints hold, as CBOR. Unlike JSON, that keeps infinities and any key of a map.

use std::collections::BTreeSet;

use ciborium::Value;
use serde::{Serialize, de::DeserializeOwned};

use crate::error::{Error, ErrorKind, Result, printable};

/// A value that a checkpoint holds as bytes.
pub trait Stored {
    /// Those bytes.
    fn to_bytes(&self) -> Result<Vec<u8>>;

    /// Fails unless [`load`](Self::load) can take `bytes`. Returns the fields within the value that they
    /// lack, and those that only they have.
    fn check(&self, bytes: &[u8]) -> Result<[Vec<String>; 2]>;

    /// Becomes what `bytes` say.
    fn load(&mut self, bytes: &[u8]) -> Result<()>;
}

pub(crate) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    ciborium::into_writer(value, &mut bytes).map_err(|error| refusal("store", &error))?;
    Ok(bytes)
}

pub(crate) fn decode<T: DeserializeOwned>(mut bytes: &[u8]) -> Result<T> {
    let value = ciborium::from_reader(&mut bytes).map_err(|error| match error {
        ciborium::de::Error::Semantic(_, reason) => refusal("read", &reason),
        ciborium::de::Error::RecursionLimitExceeded => refusal("read", &"it nests over 256 deep"),
        _ => refusal("read", &"its bytes are damaged"),
    })?;
    if bytes.is_empty() { Ok(value) } else { Err(refusal("read", &"further bytes follow it")) }
}

fn refusal(verb: &str, reason: &dyn std::fmt::Display) -> Error {
    Error::new(ErrorKind::Checkpoint, printable(&format!("cannot {verb} this field: {reason}")))
}

/// What the type of a field that is marked `#[typetorch(stored)]` must be.
#[diagnostic::on_unimplemented(
    message = "the stored field's type `{Self}` cannot be saved",
    note = "give it `#[derive(serde::Serialize, serde::Deserialize)]`"
)]
pub trait Storable: Stored {}

#[diagnostic::do_not_recommend]
impl<T: Serialize + DeserializeOwned> Storable for T {}

impl<T: Serialize + DeserializeOwned> Stored for T {
    fn to_bytes(&self) -> Result<Vec<u8>> {
        // What cannot be read again must not replace a good checkpoint.
        encode(self).and_then(|bytes| decode::<T>(&bytes).map(|_| bytes))
    }

    // serde gives a field that is absent its default, or `None`, and passes over one that is unknown.
    fn check(&self, bytes: &[u8]) -> Result<[Vec<String>; 2]> {
        let (own, stored) = (names(&encode(&decode::<T>(bytes)?)?)?, names(bytes)?);
        Ok([(&own, &stored), (&stored, &own)].map(|(a, b)| a.difference(b).cloned().collect()))
    }

    fn load(&mut self, bytes: &[u8]) -> Result<()> {
        decode(bytes).map(|value| *self = value)
    }
}

/// The path of each named part of an encoded value, with `*` for any other segment.
fn names(bytes: &[u8]) -> Result<BTreeSet<String>> {
    fn add(value: &Value, path: &str, names: &mut BTreeSet<String>) {
        for item in value.as_array().into_iter().flatten().filter(|x| x.is_array() || x.is_map()) {
            add(item, &format!("{path}.*"), names);
        }
        for (key, item) in value.as_map().into_iter().flatten() {
            let path = format!("{path}.{}", key.as_text().unwrap_or("*"));
            add(item, &path, names);
            names.insert(path);
        }
    }
    let mut names = BTreeSet::new();
    add(&decode(bytes)?, "", &mut names);
    Ok(names)
}
