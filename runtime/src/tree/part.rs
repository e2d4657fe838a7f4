//! The part of a model that patterns pick.

use super::pattern::Pattern;
use super::{Node, NodeMut, Path, Submodule, Tree, VisitMut, walks};
use crate::error::Result;

/// Some of a model's tensors and modes, under their paths in the whole. `R` is `&M` or `&mut M`.
///
/// It has the methods of [`Parameters`](crate::Parameters), but for `visit_modules`. So it can be counted, optimised,
/// saved, loaded and switched by itself. [`part`](crate::Parameters::part) and
/// [`part_mut`](crate::Parameters::part_mut) make one.
///
/// ```
/// use typetorch::nn::{BatchNorm2d, Linear};
/// use typetorch::{optim::AdamW, prelude::*};
///
/// #[derive(Parameters)]
/// struct Net {
///     backbone: (Linear<4, 4, Cpu>, BatchNorm2d<4, Cpu>),
///     head: Linear<4, 2, Cpu>,
/// }
/// let mut net = Net { backbone: (Linear::new(Cpu), BatchNorm2d::new(Cpu)), head: Linear::new(Cpu) };
///
/// net.part_mut("backbone")?.eval();
/// let optimizer = AdamW::new(&net.part("head")?, 1e-3)?;
/// assert_eq!(net.part("**.bias")?.except("backbone.1")?.parameter_count(), 6);
/// # Ok::<(), typetorch::Error>(())
/// ```
///
/// # Errors
/// A pattern that picks nothing is an error that suggests the nearest one.
#[must_use]
pub struct Part<R> {
    pub(crate) whole: R,
    pub(crate) selection: Selection,
}

/// Patterns, each with whether it adds or removes what it covers. The last that covers a path wins.
#[derive(Default)]
pub(crate) struct Selection(Vec<(Pattern, bool)>);

impl Selection {
    pub fn contains(&self, path: &str) -> bool {
        self.0.iter().rfind(|(pattern, _)| pattern.covers(path)).is_some_and(|&(_, adds)| adds)
    }

    /// `contains` for a part that is itself at `root`, as in a tuple: strips that prefix first.
    fn below(&self, root: &Path<'_>) -> impl Fn(&Path<'_>) -> bool {
        let skipped = root.text().len();
        move |at| self.contains(at.text()[skipped..].trim_start_matches('.'))
    }
}

impl<R: Tree> Part<R> {
    pub(crate) fn new(whole: R, pattern: &str) -> Result<Self> {
        Self { whole, selection: Selection::default() }.and(pattern)
    }

    /// Adds what `pattern` picks.
    pub fn and(self, pattern: &str) -> Result<Self> {
        self.with(Pattern::new(pattern), true)
    }

    /// Removes what `pattern` picks.
    pub fn except(self, pattern: &str) -> Result<Self> {
        self.with(Pattern::new(pattern), false)
    }

    fn with(mut self, pattern: Pattern, adds: bool) -> Result<Self> {
        let mut paths = Vec::new();
        self.whole.walk(&Path::ROOT, &mut |at, node| {
            paths.extend((!matches!(node, Node::Unselected)).then(|| at.text()));
            Ok(())
        })?;
        if !paths.iter().any(|path| pattern.covers(path)) {
            return Err(pattern.unmatched("part of the model", paths.iter().map(String::as_str)));
        }
        self.selection.0.push((pattern, adds));
        Ok(self)
    }
}

impl<R: Tree> Tree for Part<R> {
    walks! {
        |self, at, visit|
        {
            let selected = self.selection.below(at);
            self.whole
                .walk(at, &mut |at, node| visit(at, if selected(at) { node } else { Node::Unselected }))
        },
        self.whole.walk_mut(at, &mut Filter(self.selection.below(at), visit))
    }
}

/// Passes on to a visitor what is at the paths that a test accepts.
struct Filter<'v, 'a, 's, F>(F, &'v mut dyn VisitMut<'a, 's>);

impl<'a, 's, F: Fn(&Path<'_>) -> bool> VisitMut<'a, 's> for Filter<'_, 'a, 's, F> {
    fn node(&mut self, at: &Path<'_>, node: NodeMut<'a>) -> Result<()> {
        if self.0(at) { self.1.node(at, node) } else { Ok(()) }
    }

    fn submodule(&mut self, at: &Path<'_>, module: &mut (dyn Submodule + 's)) -> Result<()> {
        // A visitor can change all of a module, so it gets none of which something is left out.
        let mut selected = true;
        module.walk(at, &mut |at, _| {
            selected &= self.0(at);
            Ok(())
        })?;
        if selected && self.0(at) { self.1.submodule(at, module) } else { Ok(()) }
    }
}
