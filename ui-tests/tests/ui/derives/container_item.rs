use typetorch::tree::{Container, Key};

struct Pair<T>([T; 2]);

#[typetorch::container]
impl<T: Clone> Container for Pair<T> {
    type Item = T;
    type With<U> = Pair<U>;

    fn items(&self) -> impl ExactSizeIterator<Item = (Key<'_>, &T)> {
        Key::indexed(self.0.iter())
    }

    fn items_mut(&mut self) -> impl ExactSizeIterator<Item = (Key<'_>, &mut T)> {
        Key::indexed(self.0.iter_mut())
    }

    fn with_items<U>(&self, mut items: impl Iterator<Item = U>) -> Pair<U> {
        Pair([(); 2].map(|()| items.next().unwrap()))
    }
}

fn main() {}
