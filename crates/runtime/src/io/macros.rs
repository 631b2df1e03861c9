//! What the I/O types would otherwise each spell out.

/// Gives a type the `Read` and `Write` that a reference to it has.
macro_rules! io_by_reference {
    ([$($generics:tt)*] $type:ty) => {
        impl<$($generics)*> std::io::Read for $type {
            #[track_caller]
            fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
                (&*self).read(buffer)
            }

            #[track_caller]
            fn read_vectored(&mut self, buffers: &mut [std::io::IoSliceMut<'_>]) -> std::io::Result<usize> {
                (&*self).read_vectored(buffers)
            }
        }

        impl<$($generics)*> std::io::Write for $type {
            #[track_caller]
            fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
                (&*self).write(bytes)
            }

            #[track_caller]
            fn write_vectored(&mut self, slices: &[std::io::IoSlice<'_>]) -> std::io::Result<usize> {
                (&*self).write_vectored(slices)
            }

            fn flush(&mut self) -> std::io::Result<()> {
                (&*self).flush()
            }
        }
    };
}

/// Methods that never block, and are those of the std type inside.
macro_rules! as_in_std {
    ($std:ty: $(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        #[doc = concat!("As [`", stringify!($std), "::", stringify!($name), "`].")]
        pub fn $name(&self, $($argument: $type),*) -> std::io::Result<$result> {
            self.0.get().$name($($argument),*)
        }
    )*};
}
