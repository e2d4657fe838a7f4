//! The macros, with the examples that their own crate cannot compile.

/// ```
/// use typetorch::prelude::*;
///
/// #[derive(Axis)]
/// struct Seq;
///
/// let x = Tensor::<shape![Batch, Seq], f32, _>::zeros_sized([2, 5], Cpu);
/// assert_eq!(x.size(Seq), 5);
/// ```
pub use typetorch_macros::Axis;
/// # Attributes
///
/// | On a field | Meaning |
/// |---|---|
/// | `rename = "name"` | its name in paths |
/// | `flatten` | adds no name to paths |
/// | `transient` | is left out of checkpoints |
/// | `stored` | is plain data that checkpoints hold, through serde |
/// | `skip` | holds no tensor; `skip, unchecked` if it is not `Sync` |
///
/// ```
/// use typetorch::{nn::Linear, prelude::*};
///
/// #[derive(Parameters)]
/// struct Block {
///     #[typetorch(rename = "attn.c_proj")]
///     output: Linear<4, 4, Cpu>,
///     #[typetorch(flatten)]
///     gate: Linear<4, 1, Cpu>,
///     #[typetorch(transient)]
///     cache: Vec<Tensor>,
///     #[typetorch(skip)]
///     activation: fn(f32) -> f32,
/// }
///
/// let block = Block { output: Linear::new(Cpu), gate: Linear::new(Cpu), cache: vec![], activation: f32::tanh };
/// let paths: Vec<_> = block.named_parameters().into_iter().map(|(path, _)| path).collect();
/// assert_eq!(paths, ["attn.c_proj.weight", "attn.c_proj.bias", "weight", "bias"]);
/// ```
pub use typetorch_macros::Parameters;
/// It needs [`ToDevice`](macro@ToDevice), and has the same attributes.
///
/// ```
/// use typetorch::{nn::Linear, prelude::*};
///
/// #[derive(ToDevice, Replicate)]
/// struct Net<D: Device>(Linear<2, 2, D>);
///
/// let (_, _): (Net<CpuN<1>>, Net<CpuN<2>>) = Net(Linear::new(Cpu)).replicate((CpuN::<1>, CpuN::<2>))?;
/// # Ok::<(), typetorch::Error>(())
/// ```
pub use typetorch_macros::Replicate;
/// # Attributes
///
/// | On | Attribute | Meaning |
/// |---|---|---|
/// | a field | `skip` | holds no tensor, and is cloned; `skip, unchecked` if it is not `Sync` |
/// | | `split`, `copy` | a scatter splits it by rows, or gives all of it to each shard |
/// | | `transient` | is a cache: replicas and working copies keep their own |
/// | | `merge = "sum"` | how replicas' writes to it become one: also `mean`, `max`, `min`, `first` |
/// | a type parameter | `device`, `float` | a move or a cast replaces it, where no bound shows that |
/// | | `batch` | a scatter or a gather replaces it |
/// | | `fixed` | nothing replaces it |
/// | the item | `leaf` | it has [a move of its own](crate::Leaf) |
/// | | `crate = path` | where typetorch is, if it is re-exported |
///
/// ```
/// use typetorch::prelude::*;
///
/// #[derive(ToDevice)]
/// struct Samples<#[typetorch(batch)] B: Dim, D: Device, #[typetorch(fixed)] Host: Device> {
///     x: Tensor<(B, Const<8>), f32, D>,
///     #[typetorch(split)]
///     names: Vec<String>,
///     #[typetorch(copy)]
///     class_weights: Tensor<(Dyn,), f32, Host>,
///     #[typetorch(skip)]
///     score: fn(f32) -> f32,
/// }
///
/// #[derive(ToDevice)]
/// struct Counter<D: Device>(#[typetorch(merge = "sum")] std::cell::RefCell<Tensor<(), i64, D>>);
///
/// let (names, class_weights) = (vec!["a".into(); 4], Tensor::ones_sized([3], Cpu));
/// let batch: Samples<Const<4>, Cpu, Cpu> = Samples { x: Tensor::randn(Cpu), names, class_weights, score: f32::exp };
/// let (_, second): (_, Samples<Const<2>, CpuN<1>, Cpu>) = batch.scatter((Cpu, CpuN::<1>))?;
/// assert_eq!(second.names.len(), 2);
/// # Ok::<(), typetorch::Error>(())
/// ```
pub use typetorch_macros::ToDevice;
/// The [manual](crate::manual::derives#layers-behind-a-trait-object) has an example.
pub use typetorch_macros::boxed;
/// [`Container`](crate::tree::Container) has an example.
pub use typetorch_macros::container;
