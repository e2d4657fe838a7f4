//! Chooses among libtorch's attention kernels, where its own choice is a slow one.

use std::ptr;

use tch::{Kind, Tensor};
use torch_sys::C_tensor;

use super::autograd::is_recording;
use super::many_rows::is_emulated;
use super::{Status, new_tensor, number};
use crate::error::Result;

unsafe extern "C" {
    fn tt_flash_attention(
        operands: &[*const C_tensor; 3],
        dropout: f64,
        causal: bool,
        scale: *const f64,
        out: *mut *mut C_tensor,
    ) -> Status;
}

/// Two of `at::SDPBackend`. The first is unfused, and keeps every score in memory.
const MATH: i64 = 0;
const CUDNN: i64 = 3;

/// The arguments of libtorch's `scaled_dot_product_attention`.
#[derive(Clone, Copy)]
pub(crate) struct AttentionCall<'a> {
    /// The queries, the keys and the values.
    pub operands: [&'a Tensor; 3],
    pub mask: Option<&'a Tensor>,
    pub dropout: f64,
    pub causal: bool,
    pub scale: Option<f64>,
    /// How many heads of the queries share each of the others'.
    pub group: i64,
}

impl AttentionCall<'_> {
    pub fn run(self) -> Result<Tensor> {
        let kind = self.operands[0].f_kind()?;
        match self.operands[0].device() {
            tch::Device::Cuda(_) => self.on_card(),
            // Without arithmetic in 16 bits, the backward pass takes six times as long in them.
            tch::Device::Cpu
                if is_emulated(kind)
                    && self.trains()
                    && self.operands.iter().all(|x| x.kind() == kind) =>
            {
                self.in_f32(kind)
            }
            _ => self.as_libtorch_chooses(),
        }
    }

    fn trains(&self) -> bool {
        is_recording() && self.operands.iter().chain(&self.mask).any(|x| x.requires_grad())
    }

    fn as_libtorch_chooses(self) -> Result<Tensor> {
        let Self { operands: [q, k, v], mask, dropout, causal, scale, group } = self;
        Ok(Tensor::f_scaled_dot_product_attention(
            q,
            k,
            v,
            mask,
            dropout,
            causal,
            scale,
            group > 1,
        )?)
    }

    fn in_f32(self, kind: Kind) -> Result<Tensor> {
        let widen = |x: &Tensor| x.f_to_kind(if x.kind() == kind { Kind::Float } else { x.kind() });
        let ([q, k, v], mask) = (self.operands.map(widen), self.mask.map(widen).transpose()?);
        let wide = AttentionCall { operands: [&q?, &k?, &v?], mask: mask.as_ref(), ..self };
        Ok(wide.as_libtorch_chooses()?.f_to_kind(kind)?)
    }

    /// On the newest cards libtorch prefers cuDNN, which compiles a kernel for each new length. That pays
    /// only in training on rows of one length, and a decoder would wait for it at every token.
    fn on_card(self) -> Result<Tensor> {
        let Self { operands: [q, k, v], mask, dropout, causal, scale, group } = self;
        let choice =
            Tensor::f_internal_fused_sdp_choice(q, k, v, mask, dropout, causal, scale, group > 1)?;
        let avoids_cudnn = choice == CUDNN && (mask.is_some() || !self.trains());
        if avoids_cudnn && mask.is_none() && q.size().last() == v.size().last() {
            return self.flash();
        }
        if group > 1 && (avoids_cudnn || choice == MATH) {
            // The one fused kernel for `f32` and for masks takes no groups.
            let [k, v] = [k, v].map(|x| x.f_repeat_interleave_self_int(group, 1, None));
            return AttentionCall { operands: [q, &k?, &v?], group: 1, ..self }.on_card();
        }
        if avoids_cudnn { self.memory_efficient() } else { self.as_libtorch_chooses() }
    }

    fn flash(self) -> Result<Tensor> {
        let operands = self.operands.map(Tensor::as_ptr);
        let scale = self.scale.as_ref().map_or(ptr::null(), ptr::from_ref);
        // SAFETY: the tensors and the scale outlive the call, and the bridge writes a new tensor unless it fails.
        unsafe {
            new_tensor(|out| tt_flash_attention(&operands, self.dropout, self.causal, scale, out))
        }
    }

    fn memory_efficient(self) -> Result<Tensor> {
        let Self { operands: [q, k, v], dropout, causal, scale, .. } = self;
        let ((batch, heads, queries, _), (.., keys, _)) = (q.size4()?, k.size4()?);
        // The kernel takes a mask as scores to add, each row of which starts at a multiple of 16 bytes.
        let as_bias = |mask: &Tensor| -> Result<_> {
            let bias = match mask.f_kind()? {
                Kind::Bool => number::where_else(
                    mask,
                    &q.f_new_zeros([1], (q.f_kind()?, q.device()))?,
                    f64::NEG_INFINITY.into(),
                )?,
                _ => mask.shallow_clone(),
            };
            let mut sizes = bias.size();
            sizes.splice(sizes.len().saturating_sub(1).., [keys]);
            let room = bias.f_expand(sizes, false)?.f_pad([0, 8 - keys % 8], "constant", None)?;
            let rows = room.f_contiguous()?.f_narrow(-1, 0, keys)?;
            Ok(rows.f_expand([batch, heads, queries, keys], false)?)
        };
        let (bias, trains) = (self.mask.map(as_bias).transpose()?, self.trains());
        let results = Tensor::f_internal_scaled_dot_product_efficient_attention(
            q, k, v, bias, trains, dropout, causal, scale,
        )?;
        Ok(results.0)
    }
}
