"""Who is who among the ranks, and how they agree. Private, and free of Lightning."""
