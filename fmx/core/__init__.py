"""What every stage needs: errors, files, progress, the machine and the card."""
