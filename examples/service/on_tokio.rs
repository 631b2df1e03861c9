//! The service as it was.

#[tokio::main]
async fn main() -> service::Result<()> {
    service::Service::from_arguments().await?.serve().await
}
