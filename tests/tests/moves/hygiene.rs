//! Generated code depends on nothing that the user has in scope.

use typetorch::prelude::*;

use crate::models::{names, vector};

mod facade {
    pub use typetorch as inner;
}

#[no_implicit_prelude]
#[deny(warnings, clippy::pedantic)]
#[forbid(unsafe_code)]
mod hostile {
    #![allow(dead_code, non_upper_case_globals, non_camel_case_types)]

    struct Result;
    struct Ok;
    struct Box;
    struct usize;
    trait Clone {}
    trait Sync {}
    mod typetorch {}
    mod core {}
    const at: u8 = 0;
    const visit: u8 = 0;
    const field0: u8 = 0;

    #[derive(::typetorch::ToDevice, ::typetorch::Replicate, ::typetorch::Parameters)]
    #[typetorch(crate = crate::hygiene::facade::inner)]
    pub struct Model<D: ::typetorch::Device, Rule> {
        pub weight: crate::models::Vector<D>,
        pub rule: (Rule,),
        #[typetorch(skip)]
        pub rate: f64,
    }

    impl<D: ::typetorch::Device, Rule> Model<D, Rule> {
        fn walk() {}
        fn rebuild() {}
    }

    #[derive(::typetorch::ToDevice, ::typetorch::Replicate, ::typetorch::Parameters)]
    pub enum Choice {
        On(u8),
        As,
        Out {},
    }
}

#[test]
fn the_derives_need_no_prelude_and_work_through_a_re_export() {
    let model = hostile::Model { weight: vector(Cpu), rule: (hostile::Choice::As,), rate: 0.5 };
    let (moved,) = model.replicate((CpuN::<1>,)).unwrap();
    assert_eq!((names(&moved), moved.rate), (vec!["weight".into()], 0.5));
}
