//! Visits the structs and enums in a model by their type.

use std::any::type_name;

use crate::error::{Error, ErrorKind, Result};
use crate::tree::{NodeMut, Path, Submodule, Tree, VisitMut};

/// Offers each sub-module of `model` to `visit`, which says whether it was an `L`. None is an error.
pub(super) fn visit<'s, L: ?Sized>(
    model: &mut (impl Tree + ?Sized + 's),
    visit: impl FnMut(&Path<'_>, &mut (dyn Submodule + 's)) -> Result<bool>,
) -> Result<()> {
    let mut visitor = Visitor { visit, found: false };
    model.walk_mut(&Path::ROOT, &mut visitor)?;
    let message = || format!("the model has no sub-module of the type `{}`", type_name::<L>());
    if visitor.found { Ok(()) } else { Err(Error::new(ErrorKind::Invalid, message())) }
}

/// Whether the type with this `name` is `L`, but for generic arguments. For one of tch's layers in its
/// `Movable`, it is the layer that counts.
pub(super) fn is_like<L>(name: &str) -> bool {
    let wanted = type_name::<L>().rsplit("::Movable<").next().unwrap_or_default();
    wanted.split(['<', '>']).next() == name.split('<').next()
}

struct Visitor<F> {
    visit: F,
    found: bool,
}

impl<'a, 's, F: FnMut(&Path<'_>, &mut (dyn Submodule + 's)) -> Result<bool>> VisitMut<'a, 's>
    for Visitor<F>
{
    fn node(&mut self, _: &Path<'_>, _: NodeMut<'a>) -> Result<()> {
        Ok(())
    }

    fn submodule(&mut self, at: &Path<'_>, module: &mut (dyn Submodule + 's)) -> Result<()> {
        self.found |= (self.visit)(at, module).map_err(|error| error.below(at))?;
        Ok(())
    }
}
