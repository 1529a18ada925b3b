"""What the contenders' processes run. Everything that imports torch is here."""
