//! The two models that the benchmarks measure, as the shapes of their tensors.

/// GPT-2's 148 tensors: 475 MiB of `f32`.
pub fn large() -> Vec<Vec<i64>> {
    let layer = [[768, 2304], [768, 768], [768, 3072], [3072, 768]]
        .into_iter()
        .flat_map(|[inputs, outputs]| [vec![inputs, outputs], vec![outputs], vec![768]]);
    let rest = [vec![50257, 768], vec![1024, 768], vec![768], vec![768]];
    layer.cycle().take(12 * 12).chain(rest).collect()
}

/// 2,000 tensors of 1,024 or 32 elements.
pub fn small() -> Vec<Vec<i64>> {
    [vec![32, 32], vec![32]].into_iter().cycle().take(2000).collect()
}
