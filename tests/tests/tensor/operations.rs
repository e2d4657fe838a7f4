//! Every other operation, with the type that it must have.

use typetorch::prelude::*;

use crate::reference::{HERE, Here, agrees, sample};

type Floats<S> = Tensor<S, f32, Here>;

fn x() -> Floats<S3<2, 3, 4>> {
    sample(0)
}

fn y() -> Floats<S3<2, 3, 4>> {
    sample(3)
}

fn row() -> Floats<S1<4>> {
    sample(2)
}

fn mask() -> Tensor<S2<3, 1>, bool, Here> {
    sample(0)
}

fn ids() -> Tensor<S2<2, 3>, i64, Here> {
    Tensor::from_array([[2, 0, 1]; 2], HERE)
}

#[track_caller]
fn floats<S: Shape>(case: &str, found: Floats<S>) {
    agrees(case, &found);
}

#[test]
fn parts_agree() {
    floats::<S2<2, 4>>("select", x().select(At::<1>, at!(2)));
    floats::<S2<2, 4>>("select", x().select(At::<1>, -1));
    floats::<S3<2, 3, 2>>("narrow", x().narrow(Last, 1, Const::<2>));
    floats::<shape![2, 3, Dyn]>("narrow", x().narrow(Last, 1, 2));
    let [_, second] = x().split(Last, Const::<2>);
    floats::<S3<2, 3, 2>>("split", second);
    floats::<shape![2, Dyn, 4]>("chunk", x().chunk(At::<1>, 2).remove(1));
    floats::<S3<2, 3, 4>>("index_select", x().index_select(At::<1>, &ids().select(At::<0>, 0)));
    floats::<shape![2, 3, One]>("take_along", x().take_along(Last, &ids().unsqueeze(Last)));
    let (values, indices) = x().topk(Last, Const::<2>);
    floats::<S3<2, 3, 2>>("topk values", values);
    agrees::<S3<2, 3, 2>, i64, Here>("topk indices", &indices);
}

#[test]
fn the_checked_forms_agree_and_a_bad_index_leaves_the_device_usable() -> typetorch::Result<()> {
    let (picks, table) = (ids().select(At::<0>, 0), sample::<S2<5, 4>, f32>(1));
    for shift in [5, -9] {
        assert!(x().try_index_select(At::<1>, &(&picks + shift)).is_err());
        assert!(table.try_embedding(&(&picks + shift)).is_err());
        assert!(x().try_cross_entropy(&(ids() + shift)).is_err());
    }
    floats("index_select", x().try_index_select(At::<1>, &picks)?);
    floats("select", x().try_select(At::<1>, 2)?);
    floats("narrow", x().try_narrow(Last, 1, 2)?);
    floats("cat_all", Tensor::try_cat_all(&[x(), y(), x()], Last)?);
    floats("stack", Tensor::try_stack_all(&[x(), y()], At::<1>)?);
    floats("tril", x().cast::<f64>().cast_like(&y()).tril(1));
    Ok(())
}

#[test]
fn dropout_zeroes_its_share_and_scales_the_rest() {
    let dropped = Floats::<S1<4000>>::ones(HERE).dropout(0.75, true).to_vec();
    assert!(dropped.iter().all(|x| [0.0, 4.0].contains(x)));
    assert!((700..1300).contains(&dropped.iter().filter(|&&x| x != 0.0).count()));
}

#[test]
fn rearrangements_agree() {
    floats::<S2<4, 6>>("reshape", x().transpose(At::<0>, At::<1>).reshape(to![4, 6]));
    floats::<shape![Dyn]>("flatten", x().flatten());
    floats::<S3<4, 3, 2>>("transpose", x().transpose(At::<0>, Last));
    floats::<S3<2, 4, 3>>("t", x().t().contiguous());
    floats::<S3<4, 2, 3>>("permute", x().permute((Last, At::<0>, At::<1>)));
    floats::<AnyShape>("permute", x().erase_shape().permute((Last, At::<0>, At::<1>)));
    floats::<shape![2, 3, One, 4]>("unsqueeze", x().unsqueeze(At::<-2>));
    agrees::<S1<3>, bool, Here>("squeeze", &mask().squeeze(Last));
    floats::<S3<2, 3, 4>>("expand_as", row().expand_as(&x()));
    floats("tril", x().tril(1));
    floats("triu", x().triu(-1));
}

#[test]
fn joins_agree() {
    let longer: Floats<S3<2, 5, 4>> = sample(1);
    floats::<S3<2, 8, 4>>("cat", x().cat(&longer, At::<1>));
    floats::<S3<2, 8, 4>>("cat", x().cat_to(&longer, At::<1>, total!(8)));
    floats::<shape![2, Dyn, 4]>("cat", x().cat(&longer.erase_shape(), At::<1>));
    let mixed = sample::<S1<2>, i32>(0).cat(&sample::<S1<3>, f16>(0), Last);
    agrees::<S1<5>, f16, Here>("cat promoted", &mixed);
    floats::<shape![2, 3, Dyn]>("cat_all", Tensor::cat_all(&[x(), y(), x()], Last));
    floats::<S4<2, 2, 3, 4>>("stack", Tensor::stack([&x(), &y()], At::<1>));
    floats::<shape![2, Dyn, 3, 4]>("stack", Tensor::stack_all(&vec![x(), y()], At::<1>));
}

#[test]
fn masks_and_binary_functions_agree() {
    floats::<S3<2, 3, 4>>("where", row().where_(&mask(), y()));
    floats::<S2<3, 4>>("masked_fill", row().masked_fill(&mask(), f64::NEG_INFINITY));
    floats::<S3<2, 3, 4>>("pow", x().abs().pow(row()));
    floats::<S3<2, 3, 4>>("maximum", x().maximum(row()));
    floats::<S3<2, 3, 4>>("minimum", x().minimum(1.0));
    agrees("logic", &((mask() & x().gt(0)) | (!mask() ^ y().gt(0))));
    floats("leaky_relu", x().leaky_relu(0.2));
}

#[test]
fn layers_and_losses_agree() {
    let weight: Floats<S2<5, 4>> = sample(1);
    floats::<S3<2, 3, 5>>("linear", x().linear(&weight, Some(&sample(0))));
    floats::<S3<2, 3, 4>>("embedding", weight.embedding(&ids()));
    floats::<S3<2, 3, 4>>("embedding", weight.try_embedding(&ids()).unwrap());
    floats("layer_norm", x().layer_norm(&row(), &sample(0), 1e-5));
    floats::<()>("cross_entropy", x().cross_entropy(&ids()));
    floats::<()>("cross_entropy", x().reshape(to![6, 4]).cross_entropy(&ids().flatten()));
    floats::<()>("mse_loss", x().mse_loss(&y()));
    floats::<()>("l1_loss", x().l1_loss(&y()));
    floats::<()>("binary_cross_entropy", x().binary_cross_entropy_with_logits(&y().sigmoid()));
}

#[test]
fn attention_agrees() {
    let (keys, values): (Floats<S3<2, 5, 4>>, Floats<S3<2, 5, 2>>) = (sample(1), sample(2));
    floats::<S3<2, 3, 2>>("attention", x().attention(&keys, &values));
    let visible = sample::<S2<3, 5>, bool>(0);
    floats::<S3<2, 3, 2>>("masked_attention", x().masked_attention(&keys, &values, &visible));
    floats::<S3<2, 3, 4>>("causal_attention", x().causal_attention(&y(), &y()));
    floats::<S3<2, 3, 2>>("causal_attention after a cache", x().causal_attention(&keys, &values));
}

#[test]
#[should_panic(expected = "different dtypes: `f32` and `bool`")]
fn a_dynamic_mask_is_no_bias() {
    let (x, mask) = (x().erase(), sample::<S2<3, 3>, bool>(0).erase());
    drop(x.biased_attention(&x, &x, &mask));
}

#[test]
fn operators_take_values_references_and_parameters() {
    let tensor = || Tensor::from_array([6.0_f32, -2.0], HERE);
    let parameter = || Parameter::new(tensor());
    let (t, p) = (tensor(), parameter());
    let doubles = [tensor() + tensor(), &t + &p, &p + tensor(), parameter() + parameter(), &p * 2];
    assert_eq!(doubles.map(|sum| sum.to_array()), [[12.0, -4.0]; 5]);
    let negatives = [-tensor(), -&t, -&p, -parameter(), 0.0 - &p, -1 * parameter()];
    assert_eq!(negatives.map(|negative| negative.to_array()), [[-6.0, 2.0]; 6]);
}

#[test]
fn an_assignment_to_a_tensor_leaves_its_views_alone() {
    let mut x = Tensor::from_array([1_i64, 2], HERE);
    let first = x.select(Last, 0);
    x += 10;
    x *= &x.clone();
    assert_eq!((x.to_array(), first.item()), ([121, 144], 1));
}

#[test]
fn a_sparse_tensor_has_the_same_elements_and_type() {
    let dense = x().relu();
    let sparse: Floats<S3<2, 3, 4>> = dense.to_sparse().to_sparse();
    assert!(sparse.is_sparse() && sparse.clone().is_sparse() && (&sparse * 2.0).is_sparse());
    assert!(!sparse.to_dense().is_sparse() && sparse.to_dense().equal(&dense));
    assert_eq!((sparse.to_vec(), sparse.to_string()), (dense.to_vec(), dense.to_string()));
}
