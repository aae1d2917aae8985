"""From a schedule with blocks and threads to loop IR and PTX, and that IR's emulator."""
