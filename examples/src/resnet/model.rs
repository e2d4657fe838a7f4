//! The network. Its field names are the checkpoint's keys.

use typetorch::nn::{AdaptiveAvgPool2d, BatchNorm2d, Conv2d, Conv2dConfig, LinearOf, MaxPool2d};
use typetorch::prelude::*;

/// The axis of the logits.
#[derive(Axis)]
pub struct Class;

/// A batch of images of any size, with `C` channels.
pub type Images<B, const C: usize, T, D> = Tensor<shape![B, { C }, Dyn, Dyn], T, D>;

/// The 18-layer residual network.
#[derive(ToDevice, Replicate, Parameters)]
pub struct ResNet18<D: Device, T: Float = f32> {
    conv1: Conv2d<3, 64, D, T>,
    bn1: BatchNorm2d<64, D, T>,
    maxpool: MaxPool2d,
    layer1: [Block<64, D, T>; 2],
    layer2: Stage<64, 128, D, T>,
    layer3: Stage<128, 256, D, T>,
    layer4: Stage<256, 512, D, T>,
    global_pool: AdaptiveAvgPool2d,
    fc: LinearOf<Const<512>, Class, D, T>,
}

impl<D: Device, T: Float> ResNet18<D, T> {
    /// An untrained network for this many classes.
    pub fn new(classes: usize, device: D) -> Self {
        Self {
            conv1: conv(7, 2, device),
            bn1: BatchNorm2d::new(device),
            maxpool: MaxPool2d::new(3).stride(2).padding(1),
            layer1: [Block::new(device), Block::new(device)],
            layer2: Stage::new(device),
            layer3: Stage::new(device),
            layer4: Stage::new(device),
            global_pool: AdaptiveAvgPool2d,
            fc: LinearOf::new_sized(512, classes, device),
        }
    }

    /// The logits of each image.
    pub fn forward<B: Dim>(&self, images: &Images<B, 3, T, D>) -> Tensor<(B, Class), T, D> {
        let x = self.maxpool.forward(&self.bn1.forward(&self.conv1.forward(images)).relu());
        let x = self.layer1.iter().fold(x, |x, block| block.forward(&x));
        let x = self.layer4.forward(&self.layer3.forward(&self.layer2.forward(&x)));
        self.fc.forward(&self.global_pool.forward(&x).squeeze(At::<3>).squeeze(At::<2>))
    }
}

/// A convolution that keeps an image's size but for its stride.
fn conv<const I: usize, const O: usize, D: Device, T: Float>(
    kernel: usize,
    stride: usize,
    device: D,
) -> Conv2d<I, O, D, T> {
    let config = Conv2dConfig::kernel(kernel).stride(stride).padding(kernel / 2).without_bias();
    Conv2d::new(config, device)
}

/// The two convolutions that a shortcut goes around.
#[derive(ToDevice, Replicate, Parameters)]
struct Residual<const I: usize, const O: usize, D: Device, T: Float> {
    conv1: Conv2d<I, O, D, T>,
    bn1: BatchNorm2d<O, D, T>,
    conv2: Conv2d<O, O, D, T>,
    bn2: BatchNorm2d<O, D, T>,
}

impl<const I: usize, const O: usize, D: Device, T: Float> Residual<I, O, D, T> {
    fn new(stride: usize, device: D) -> Self {
        Self {
            conv1: conv(3, stride, device),
            bn1: BatchNorm2d::new(device),
            conv2: conv(3, 1, device),
            bn2: BatchNorm2d::new(device),
        }
    }

    fn forward<B: Dim>(
        &self,
        x: &Images<B, I, T, D>,
        shortcut: &Images<B, O, T, D>,
    ) -> Images<B, O, T, D> {
        let x = self.bn1.forward(&self.conv1.forward(x)).relu();
        (self.bn2.forward(&self.conv2.forward(&x)) + shortcut).relu()
    }
}

/// A block whose shortcut is its input.
#[derive(ToDevice, Replicate, Parameters)]
struct Block<const C: usize, D: Device, T: Float>(#[typetorch(flatten)] Residual<C, C, D, T>);

impl<const C: usize, D: Device, T: Float> Block<C, D, T> {
    fn new(device: D) -> Self {
        Self(Residual::new(1, device))
    }

    fn forward<B: Dim>(&self, x: &Images<B, C, T, D>) -> Images<B, C, T, D> {
        self.0.forward(x, x)
    }
}

/// Two blocks, of which the first halves the image and widens its channels.
#[derive(ToDevice, Replicate, Parameters)]
struct Stage<const I: usize, const O: usize, D: Device, T: Float> {
    #[typetorch(rename = "0")]
    first: Residual<I, O, D, T>,
    #[typetorch(rename = "0.downsample")]
    downsample: (Conv2d<I, O, D, T>, BatchNorm2d<O, D, T>),
    #[typetorch(rename = "1")]
    second: Block<O, D, T>,
}

impl<const I: usize, const O: usize, D: Device, T: Float> Stage<I, O, D, T> {
    fn new(device: D) -> Self {
        Self {
            first: Residual::new(2, device),
            downsample: (conv(1, 2, device), BatchNorm2d::new(device)),
            second: Block::new(device),
        }
    }

    fn forward<B: Dim>(&self, x: &Images<B, I, T, D>) -> Images<B, O, T, D> {
        let shortcut = self.downsample.1.forward(&self.downsample.0.forward(x));
        self.second.forward(&self.first.forward(x, &shortcut))
    }
}
