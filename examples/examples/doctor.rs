//! Prints the state of libtorch and its back ends, with the cause of a missing GPU.

fn main() {
    println!("{}", typetorch::DeviceReport::probe());
}
