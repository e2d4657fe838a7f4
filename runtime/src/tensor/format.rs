//! How tensors print.

use std::fmt;

use tch::TchError;

use super::Tensor;
use crate::device::Device;
use crate::dtype::{self, DType};
use crate::shape::Shape;
use crate::sys::inspect::inspect;
use crate::tensor::Parameter;

/// A tensor with more elements than this shows only the ends of its long axes.
const FULL_UP_TO: usize = 1000;
/// How many items show at each end.
const EDGE: usize = 3;

/// The elements, nested as in NumPy. A precision, as in `{:.2}`, applies to each.
impl<S: Shape, T: DType, D: Device> fmt::Display for Tensor<S, T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if inspect(self.as_tch()).is_ok_and(|meta| meta.hollow) {
            return f.write_str("<not in memory>");
        }
        match Excerpt::new(self.as_tch(), f.precision()) {
            Ok(excerpt) => excerpt.write(f, 0, &excerpt.cells),
            Err(error) => write!(f, "<unreadable: {}>", crate::Error::from(error)),
        }
    }
}

/// The shape, with its names, the dtype and the device; then the elements.
impl<S: Shape, T: DType, D: Device> fmt::Debug for Tensor<S, T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |position: usize| S::AXES.and_then(|axes| axes.get(position)?.name);
        let axes: Vec<_> = (self.shape().iter().enumerate())
            .map(|(i, size)| name(i).map_or(size.to_string(), |name| format!("{name}={size}")))
            .collect();
        let (axes, kind, device) = (axes.join(", "), dtype::name(self.dtype()), self.handle.device);
        let gap = if self.dim() > 1 { '\n' } else { ' ' };
        write!(f, "Tensor<[{axes}], {kind}, {device}>{gap}")?;
        fmt::Display::fmt(self, f)
    }
}

impl<S: Shape, T: DType, D: Device> fmt::Display for Parameter<S, T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&**self, f)
    }
}

/// The elements that show, as text.
struct Excerpt {
    /// For each axis, how many items show and whether some are left out.
    axes: Vec<(usize, bool)>,
    cells: Vec<String>,
    width: usize,
}

impl Excerpt {
    fn new(tensor: &tch::Tensor, precision: Option<usize>) -> Result<Self, TchError> {
        let mut shown = tensor.f_detach()?;
        let mut axes = Vec::new();
        for (axis, size) in (0..).zip(tensor.size()) {
            let cut = tensor.numel() > FULL_UP_TO && size as usize > 2 * EDGE;
            if cut {
                let ends: Vec<_> = (0..EDGE as i64).chain(size - EDGE as i64..size).collect();
                let ends = tch::Tensor::f_from_slice(&ends)?.f_to(shown.device())?;
                shown = shown.f_index_select(axis, &ends)?;
            }
            axes.push((if cut { 2 * EDGE } else { size as usize }, cut));
        }
        let flat = shown.f_to_dense(None, false)?.f_to(tch::Device::Cpu)?.f_reshape(-1)?;
        let cells = match flat.f_kind()? {
            tch::Kind::Bool => texts(Vec::<i64>::try_from(flat)?, |value| (value != 0).to_string()),
            _ if flat.is_floating_point() => floats(Vec::try_from(flat)?, precision.unwrap_or(4)),
            _ => texts(Vec::<i64>::try_from(flat)?, |value| value.to_string()),
        };
        let width = cells.iter().map(String::len).max().unwrap_or(0);
        Ok(Self { axes, cells, width })
    }

    /// Writes `cells`, which are one item of the axis before `depth`.
    fn write(&self, f: &mut fmt::Formatter<'_>, depth: usize, cells: &[String]) -> fmt::Result {
        if cells.is_empty() {
            return f.write_str("[]");
        }
        let Some(&(count, cut)) = self.axes.get(depth) else {
            return write!(f, "{:>1$}", cells[0], self.width);
        };
        let gap = match self.axes.len() - depth - 1 {
            0 => ", ".into(),
            inner => format!(",{}{}", "\n".repeat(inner.min(2)), " ".repeat(depth + 1)),
        };
        f.write_str("[")?;
        for (index, item) in cells.chunks(cells.len() / count).enumerate() {
            if index > 0 {
                f.write_str(&gap)?;
            }
            if cut && index == EDGE {
                write!(f, "...{gap}")?;
            }
            self.write(f, depth + 1, item)?;
        }
        f.write_str("]")
    }
}

fn texts<V>(values: Vec<V>, text: impl Fn(V) -> String) -> Vec<String> {
    values.into_iter().map(text).collect()
}

/// All in scientific notation if any is too large or too small for fixed notation.
fn floats(values: Vec<f64>, precision: usize) -> Vec<String> {
    let extreme = |value: &f64| value.is_normal() && !(1e-4..1e8).contains(&value.abs());
    match values.iter().any(extreme) {
        true => texts(values, |value| format!("{value:.precision$e}")),
        false => texts(values, |value| format!("{value:.precision$}")),
    }
}
